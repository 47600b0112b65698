"""Greedy generation from a Llama whose attention runs in oprkit over one paged cache, checked against Transformers.

    python examples/generate.py [MODEL] [--device cpu|cuda] [--dtype float32|float16|bfloat16] [--tokens N]

MODEL is a name on the Hugging Face hub, a folder, or `random` for a small, randomly initialised Llama. Prompts enter
the cache in chunks, through KVCacheAppend and FusedAttnForward. Each later token is one DecodeAttn call a layer, and on
a GPU that whole step is one CUDA graph.
"""

import argparse
import copy
from collections.abc import Callable, Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import oprkit as ok

QUESTIONS = [
    "Hi!",
    "What is the capital of France?",
    "Finish this story in one sentence. " + "The lighthouse keeper climbed the stairs, and lit the lamp. " * 6,
]
PAGE_TOKENS = 16
CHUNK_TOKENS = 48
MAX_TOKENS = 8192

Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's index, and its q, k and v as [tokens, heads, head_size]."""


class PagedLlama:
    """A batch of sequences. Its pages come from a shuffled pool that starts full of NaN, as a used one might."""

    def __init__(self, handle: ok.Handle, model: LlamaForCausalLM, batch: int, longest: int) -> None:
        self.handle, self.model, config, device = handle, model, model.config, model.device
        pages = batch * -(-longest // PAGE_TOKENS)
        shape = (config.num_hidden_layers, 2, pages, PAGE_TOKENS, config.num_key_value_heads, config.head_dim)
        self.pools = torch.full(shape, torch.nan, dtype=model.dtype, device=device)
        self.page_table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        # Transformers repeats each angle for the two halves of a head.
        tables = model.model.rotary_emb(torch.zeros((), device=device), torch.arange(longest, device=device)[None])
        self.cos, self.sin = (table[0, :, : config.head_dim // 2] for table in tables)

    def cache(self, layer: int) -> dict[str, torch.Tensor]:
        k_cache, v_cache = self.pools[layer]
        places = {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": self.lengths, "page_table": self.page_table}
        return places | {"rotary_cos": self.cos, "rotary_sin": self.sin}

    def forward(self, tokens: torch.Tensor, attend: Attend) -> torch.Tensor:
        hidden = self.model.model.embed_tokens(tokens)
        for index, layer in enumerate(self.model.model.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
            hidden = hidden + attention.o_proj(attend(index, q, k, v).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.model.lm_head(self.model.model.norm(hidden))

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        """Each prompt's last logits."""
        append = self.handle.create_operator("KVCacheAppend")
        attention = self.handle.create_operator("FusedAttnForward", causal=True)

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            rotated, lengths = append(q, k=k, v=v, cu_seqlens=offsets, **self.cache(layer))
            out, paging = torch.empty_like(q), {"page_table": self.page_table, "seqlens_k": lengths}
            attention(rotated, *self.pools[layer], cu_seqlens_q=offsets, **paging, out=out, lse=None)
            return out

        last_logits = {}
        for chunk in chunks(prompts):
            offsets = self.lengths.new_tensor([0, *map(len, chunk)]).cumsum(0, dtype=torch.int32)
            logits = self.forward(self.lengths.new_tensor([token for part in chunk for token in part]), attend)
            last_logits |= {row: logits[offsets[row + 1] - 1] for row, part in enumerate(chunk) if part}
            self.lengths += offsets.diff()
        return torch.stack([last_logits[row] for row in range(len(prompts))])

    def make_step(self, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A function that gives the logits after `tokens`, which it reads anew each time, as it does the lengths."""
        decode = self.handle.create_operator("DecodeAttn")

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(q)
            decode(q[:, None], k=k[:, None], v=v[:, None], **self.cache(layer), out=out[:, None], lse=None)
            return out

        if self.handle.device.kind == "cpu":
            return lambda: self.forward(tokens, attend)
        # A first call compiles. It does no harm, as the lengths stay, and the replay appends the same tokens again.
        self.forward(tokens, attend)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = self.forward(tokens, attend)

        def replay() -> torch.Tensor:
            graph.replay()
            return logits.clone()

        return replay


def chunks(prompts: list[list[int]]) -> Iterator[list[list[int]]]:
    """At most CHUNK_TOKENS at a time, as each prompt's part of them."""
    numbered = [(row, token) for row, prompt in enumerate(prompts) for token in prompt]
    for first in range(0, len(numbered), CHUNK_TOKENS):
        chunk = numbered[first : first + CHUNK_TOKENS]
        yield [[token for owner, token in chunk if owner == row] for row in range(len(prompts))]


def generate(
    handle: ok.Handle, model: LlamaForCausalLM, prompts: list[list[int]], count: int, stops: list[int]
) -> list[torch.Tensor]:
    """For each prompt, the logits of each generated token."""
    llama = PagedLlama(handle, model, len(prompts), max(map(len, prompts)) + count)
    logits, results = llama.prefill(prompts), [[] for _ in prompts]
    tokens = logits.argmax(1)
    step = llama.make_step(tokens)
    for _ in range(count):
        for row in (llama.lengths >= 0).nonzero().flatten().tolist():
            results[row].append(logits[row])
        tokens.copy_(logits.argmax(1))
        # A negative length makes a finished row idle.
        llama.lengths.masked_fill_(torch.isin(tokens, tokens.new_tensor(stops)), -1)
        logits = step()
        llama.lengths += llama.lengths >= 0
    handle.synchronize()
    return [torch.stack(rows).float() for rows in results]


def load(name: str) -> tuple[LlamaForCausalLM, list[list[int]], Callable[[list[int]], str]]:
    """The model in float32, its prompts, and a function from tokens to text."""
    if name == "random":
        torch.manual_seed(0)
        sizes = {"hidden_size": 384, "intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": 500}
        config = LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, initializer_range=0.08)
        return LlamaForCausalLM(config).eval(), [torch.randint(500, (n,)).tolist() for n in (1, 37, 300)], str
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    if not isinstance(model, LlamaForCausalLM):
        raise ValueError(f"{name} is a {type(model).__name__}; this example needs a LlamaForCausalLM")
    if (rope := model.model.rotary_emb.rope_type) in ("dynamic", "longrope"):
        raise ValueError(f"{name} has {rope} RoPE, whose angles change with the length; this example needs fixed ones")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    encoded = (
        tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        if tokenizer.chat_template
        else tokenizer(QUESTIONS)
    )
    return model, encoded["input_ids"], lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)


def their_logits(model: LlamaForCausalLM, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([prompt + tokens[:-1]], device=model.device)).logits[0, len(prompt) - 1 :].float()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate (default: %(default)s)")
    options = parser.parse_args()
    if not 1 <= options.tokens <= MAX_TOKENS:
        parser.error(f"--tokens must be from 1 to {MAX_TOKENS}")
    try:
        handle = ok.create_handle(options.device)
        reference, prompts, to_text = load(options.model)
    except (OSError, ValueError, ok.OprkitError) as error:
        parser.error(str(error))
    if handle.device.kind == "cuda":
        torch.cuda.set_device(str(handle.device))
    model = copy.deepcopy(reference.to(str(handle.device))).to(getattr(torch, options.dtype))
    model.model.rotary_emb = reference.model.rotary_emb  # its frequencies stay in float32
    end_tokens = reference.generation_config.eos_token_id
    stops = [] if end_tokens is None else torch.tensor(end_tokens).flatten().tolist()

    matches = []
    for prompt, logits in zip(prompts, generate(handle, model, prompts, options.tokens, stops), strict=True):
        tokens = logits.argmax(1).tolist()
        expected = their_logits(reference, prompt, tokens)
        error, own_error = (
            (x - expected).norm() / expected.norm() for x in (logits, their_logits(model, prompt, tokens))
        )
        print(f"{len(prompt):4} tokens in, logits off by {error:.1e}: {to_text(tokens)!r}")
        # In 16 bits, a near tie may fall either way, so the yardstick is Transformers' own error in that dtype.
        ends_in_time = not set(tokens[:-1]) & set(stops) and (len(tokens) == options.tokens or tokens[-1] in stops)
        is_greedy = ends_in_time and tokens == expected.argmax(1).tolist()
        matches.append(is_greedy and error <= 1e-4 if options.dtype == "float32" else error <= 2 * own_error)
    if not all(matches):
        raise SystemExit("The results do not match Transformers'.")
    print("The results match Transformers'.")


if __name__ == "__main__":
    main()
