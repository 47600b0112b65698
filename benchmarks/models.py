"""Whole Transformers models with "oprkit" and with "sdpa" as their attention: python benchmarks/models.py

The weights are random, in bfloat16. The models run eagerly, so the host's time counts.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

import oprkit.torch

ROUNDS, NEW_TOKENS = 21, 4
MAX_ERROR = 0.05  # of the outputs' norm, between two bfloat16 runs through every layer
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}

Run = Callable[[], torch.Tensor]


def build(kind: Any, config: Any) -> Any:
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16).eval()


def tokens(batch: int, length: int, shortest: int | None = None, left: bool = False) -> dict[str, torch.Tensor]:
    real = torch.arange(length) < torch.linspace(shortest or length, length, batch)[:, None]
    mask = (real.flip(1) if left else real).long().cuda()
    return {"input_ids": torch.randint_like(mask, 1000, 30000), "attention_mask": mask}


def decoding(model: Any, inputs: dict[str, torch.Tensor], rewinds: bool) -> Run:
    """The steps after a prefill. Unless it `rewinds`, every step has a length that neither library has planned for."""
    prompt, spare = inputs["input_ids"], (ROUNDS + 1) * NEW_TOKENS
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, spare), value=1)
    cache = model(**inputs, logits_to_keep=1).past_key_values

    def run() -> torch.Tensor:
        for step in range(NEW_TOKENS):
            logits = model(prompt[:, step, None], mask[:, : cache.get_seq_length() + 1], past_key_values=cache).logits
        if rewinds:
            cache.crop(-NEW_TOKENS)
        return logits

    return run


def cases() -> Iterator[tuple[str, Any, Callable[[], Run], int]]:
    bert, ragged = build(transformers.AutoModel, transformers.BertConfig()), tokens(64, 512, shortest=32)
    yield "bert-base, 64 of 32 to 512 tokens", bert, lambda: lambda: bert(**ragged).last_hidden_state, 1
    llama = build(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**LLAMA_1B, max_position_embeddings=8192))

    def prefill(inputs: dict[str, torch.Tensor]) -> Run:
        return lambda: llama(**inputs, logits_to_keep=1).logits

    for label, inputs in (("8 of 2048", tokens(8, 2048)), ("8 of 256 to 2048", tokens(8, 2048, 256, left=True))):
        yield f"llama-1b prefill, {label}", llama, partial(prefill, inputs), 1
        yield f"llama-1b decode, {label}", llama, partial(decoding, llama, inputs, True), NEW_TOKENS
    yield "llama-1b decode, 8 of 1024, new lengths", llama, partial(decoding, llama, tokens(8, 1024), False), NEW_TOKENS


def milliseconds(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


@torch.inference_mode()
def main() -> None:
    oprkit.torch.register_with_transformers()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Transformers {transformers.__version__}")
    print(f"{'ms a forward pass':40}{'oprkit':>9}{'sdpa':>9}{'ratio':>7}")
    for label, model, prepare, passes in cases():
        runs, outputs, times = {}, [], {"oprkit": [], "sdpa": []}
        for name in times:
            model.set_attn_implementation(name)
            runs[name] = prepare()
            outputs.append(runs[name]().float())
        if not (error := (outputs[0] - outputs[1]).norm() / outputs[1].norm()) < MAX_ERROR:
            raise SystemExit(f"the outputs of {label} differ by {error:.3f}")
        for index in range(ROUNDS):
            for name in sorted(times, reverse=bool(index % 2)):
                model.set_attn_implementation(name)
                times[name].append(milliseconds(runs[name]) / passes)
        ours, theirs = map(statistics.median, times.values())
        print(f"{label:40}{ours:9.2f}{theirs:9.2f}{theirs / ours:7.2f}", flush=True)


if __name__ == "__main__":
    main()
