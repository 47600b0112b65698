"""What differs between the models: what a token caches, the projections around attention, and if a graph can run it."""

import torch
from transformers import DeepseekV3ForCausalLM, LlamaForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama import modeling_llama as llama

from .pages import PAGE_TOKENS

Model = LlamaForCausalLM | DeepseekV3ForCausalLM


def new_pool(pages: int, heads: int, channels: int, like: torch.Tensor) -> torch.Tensor:
    # A slot that was never written may hold anything.
    return like.new_full((pages, PAGE_TOKENS, heads, channels), torch.nan)


class GroupedAttention:
    """A Llama's layer. A token caches a key and a value for each KV head."""

    def __init__(self, module: llama.LlamaAttention, pages: int) -> None:
        self.module, self.scale = module, module.scaling
        sizes = (pages, module.config.num_key_value_heads, module.head_dim)
        self.k_pages, self.v_pages = (new_pool(*sizes, like=module.o_proj.weight) for _ in range(2))

    def project_in(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        projections = (self.module.q_proj, self.module.k_proj, self.module.v_proj)
        q, k, v = (project(hidden).unflatten(1, (-1, self.module.head_dim)) for project in projections)
        q, k = llama.apply_rotary_pos_emb(q, k, cos, sin)
        return q, k, v

    def project_out(self, out: torch.Tensor) -> torch.Tensor:
        return self.module.o_proj(out.flatten(1))


class LatentAttention:
    """A DeepSeek-V3's layer, in the absorbed form. A token caches one head: its latent, then its rotated channels."""

    def __init__(self, module: deepseek.DeepseekV3Attention, pages: int) -> None:
        # The default scale would follow the absorbed head's size, and lack YaRN's factor.
        self.module, self.scale = module, module.scaling
        self.k_pages = new_pool(pages, 1, module.kv_lora_rank + module.qk_rope_head_dim, like=module.o_proj.weight)
        self.v_pages = self.k_pages[..., : module.kv_lora_rank]
        # These would expand every cached latent into each head's key and value. They are linear, so they can act on
        # the step's queries and outputs instead.
        by_head = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        self.key_weight, self.value_weight = by_head.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
        interleaved = module.config.rope_interleave
        self.rotate = deepseek.apply_rotary_pos_emb_interleave if interleaved else deepseek.apply_rotary_pos_emb

    def _queries(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.module.q_lora_rank is None:
            return self.module.q_proj(hidden)
        return self.module.q_b_proj(self.module.q_a_layernorm(self.module.q_a_proj(hidden)))

    def project_in(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """There is no v to append, because the values are the keys' first channels."""
        module, rope = self.module, self.module.qk_rope_head_dim
        queries = self._queries(hidden).unflatten(1, (module.num_heads, -1))
        q_plain, q_rope = queries.split([module.qk_nope_head_dim, rope], dim=2)
        latent, k_rope = module.kv_a_proj_with_mqa(hidden)[:, None].split([module.kv_lora_rank, rope], dim=2)
        q_rope, k_rope = self.rotate(q_rope, k_rope, cos, sin)
        q_latent = torch.einsum("thd,hdr->thr", q_plain, self.key_weight)
        return torch.cat([q_latent, q_rope], dim=2), torch.cat([module.kv_a_layernorm(latent), k_rope], dim=2), None

    def project_out(self, out: torch.Tensor) -> torch.Tensor:
        return self.module.o_proj(torch.einsum("thr,hdr->thd", out, self.value_weight).flatten(1))


def attention_layers(model: Model, pages: int) -> list[GroupedAttention | LatentAttention]:
    kind = LatentAttention if isinstance(model, DeepseekV3ForCausalLM) else GroupedAttention
    return [kind(layer.self_attn, pages) for layer in model.model.layers]


def can_be_captured(model: Model) -> bool:
    """Transformers may read on the host which experts were chosen, and a CUDA graph cannot wait for that."""
    return not any(isinstance(layer.mlp, deepseek.DeepseekV3MoE) for layer in model.model.layers)
