"""Small models, as a pair with "oprkit" and "eager" attention, and batches for them."""

import copy

import torch
import transformers as hf

import oprkit.torch as okt

okt.register_with_transformers()

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1}
DECODER = SIZES | TOKENS | {"num_key_value_heads": 1, "head_dim": 64}
WHISPER = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
DECODERS = {
    "gpt2": hf.GPT2Config(n_embd=128, n_head=2, n_layer=2, **TOKENS),
    "llama": hf.LlamaConfig(**DECODER),
    "mistral-window": hf.MistralConfig(**DECODER, sliding_window=5),
    "gemma2-softcap": hf.Gemma2Config(
        **DECODER, sliding_window=4, attn_logit_softcapping=1.0, query_pre_attn_scalar=64
    ),
    "gpt-oss-sinks": hf.GptOssConfig(**DECODER, sliding_window=4, num_local_experts=1, num_experts_per_tok=1),
}


def pair(kind, config, device="cpu", dtype=torch.float32):
    """Ours, and the same weights in eager float32."""
    torch.manual_seed(0)
    ours = kind.from_config(copy.deepcopy(config), attn_implementation="oprkit").to(device, dtype).eval()
    eager = copy.deepcopy(ours).float()
    eager.set_attn_implementation("eager")
    assert (ours.config._attn_implementation, eager.config._attn_implementation) == ("oprkit", "eager")
    return ours, eager


def batch(side, device="cpu", length=12):
    ids = torch.randint(2, 50, (3, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) < torch.tensor([[length], [3], [length - 4]])
    mask = {"right": real, "left": real.flip(1), "none": real | True, "holes": real & (torch.arange(length) != 1)}[side]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


@torch.no_grad()
def assert_same_logits(ours, eager, inputs, real=...):
    """In bfloat16 the error may be twice that of eager attention in bfloat16."""

    def logits(model):
        return (
            model(**{name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()})
            .logits[real]
            .float()
        )

    expected = logits(eager)
    allowed = 1e-4 * expected.abs().max()
    if ours.dtype != torch.float32:
        allowed = 2 * (logits(copy.deepcopy(eager).to(ours.dtype)) - expected).abs().max()
    assert (logits(ours) - expected).abs().max() <= allowed


def pair_for(handle, kind, config):
    return pair(kind, config, str(handle.device), torch.float32 if handle.device.kind == "cpu" else torch.bfloat16)
