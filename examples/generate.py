"""Greedy generation from a Llama or a DeepSeek-V3 by continuous batching on oprkit, checked against Transformers.

    python examples/generate.py [MODEL] [--device cpu|cuda] [--dtype float32|float16|bfloat16] [--tokens N]

MODEL is a name on the Hugging Face hub, a folder, or `random` or `random-deepseek` for a small, randomly initialised
Llama or DeepSeek-V3. Requests arrive a few steps apart and share one paged cache. A step mixes chunks of prompts with
single tokens, and on a GPU it is one CUDA graph, unless the model has experts. The engine is in the folder `engine`.
"""

import argparse
import copy
import itertools
from collections.abc import Callable

import torch
from engine import Limits, Model, Request, Runner, Scheduler
from engine.pages import pages_for
from engine.scheduler import shared_prefix
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, LlamaConfig

import oprkit as ok

QUESTIONS = [
    "Hi!",
    "What is the capital of France?",
    "Finish this story in one sentence. " + "The lighthouse keeper climbed the stairs, and lit the lamp. " * 6,
]
STEP_TOKENS = 48
RUNNING_REQUESTS = 4
STEPS_BETWEEN_ARRIVALS = 2
MAX_TOKENS = 8192
RANDOM_SIZES = {"hidden_size": 384, "intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": 500}
RANDOM_MODELS = {
    "random": LlamaConfig(**RANDOM_SIZES, num_attention_heads=6, num_key_value_heads=2, initializer_range=0.08),
    "random-deepseek": DeepseekV3Config(
        **RANDOM_SIZES,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=96,
        first_k_dense_replace=3,  # no experts, so that a graph can run it
        initializer_range=0.08,
    ),
}


def generate(
    handle: ok.Handle, model: Model, prompts: list[list[int]], count: int, stops: list[int]
) -> list[torch.Tensor]:
    """For each prompt, the logits of each generated token."""
    longest = max(map(len, prompts)) + count
    limits = Limits(STEP_TOKENS, RUNNING_REQUESTS, longest, pages=RUNNING_REQUESTS * pages_for(longest))
    scheduler, runner = Scheduler(limits, stops), Runner(model, limits)
    results: dict[Request, list[torch.Tensor]] = {Request(prompt, count): [] for prompt in prompts}
    arrivals = {index * STEPS_BETWEEN_ARRIVALS: request for index, request in enumerate(results)}
    steps = mixed = hinted = 0
    for clock in itertools.count():
        if clock in arrivals:
            scheduler.add(arrivals.pop(clock))
        if not (step := scheduler.next_step()):
            if arrivals:
                continue
            break
        logits = runner.run(step)
        next_tokens = logits.argmax(1).tolist()
        handle.poll()  # a graph cannot raise, and reading the tokens has waited for it
        scheduler.finish_step(step, next_tokens)

        for chunk, row in zip(step, logits, strict=True):
            if chunk.end >= len(chunk.request.prompt):
                results[chunk.request].append(row)
        steps += 1
        mixed += len({chunk.start < len(chunk.request.prompt) for chunk in step}) == 2
        hinted += shared_prefix(step) > 0
    reused = sum(request.reused for request in results)
    print(f"{steps} steps, {mixed} of them mixed and {hinted} with a shared prefix; {reused} prompt tokens reused")
    return [torch.stack(rows).float() for rows in results.values()]


def load(name: str) -> tuple[Model, list[list[int]], Callable[[list[int]], str]]:
    """The model in float32, its prompts, and a function from tokens to text."""
    if name in RANDOM_MODELS:
        torch.manual_seed(0)
        system, *questions = (torch.randint(500, (n,)).tolist() for n in (70, 1, 37, 230, 10, 5))
        model = AutoModelForCausalLM.from_config(RANDOM_MODELS[name])
        return model.eval(), [*(system + each for each in questions), [7]], str
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    if not isinstance(model, Model):
        raise ValueError(f"{name} is a {type(model).__name__}; this example needs a Llama or a DeepSeek-V3")
    if (rope := model.model.rotary_emb.rope_type) in ("dynamic", "longrope"):
        raise ValueError(f"{name} has {rope} RoPE, whose angles change with the length; this example needs fixed ones")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    encoded = (
        tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        if tokenizer.chat_template
        else tokenizer(QUESTIONS)
    )
    return model, encoded["input_ids"], lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True)


def their_logits(model: Model, prompt: list[int], tokens: list[int]) -> torch.Tensor:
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
        handle = ok.functional.shared_handle(ok.create_handle(options.device).device)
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
