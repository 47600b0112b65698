"""The engine of examples/generate.py, under more pressure than that program puts on it."""

import copy
import importlib
import random
from pathlib import Path

import pytest
import torch
import transformers

import oprkit as ok


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("engine")


def branching_prompts(rng, count):
    """Many share a start, and some are equal."""
    stems = [[rng.randrange(50) for _ in range(64)] for _ in range(2)]
    tails = ([rng.randrange(50) for _ in range(rng.choice([0, 0, 3, 20]))] for _ in range(count))
    return [rng.choice(stems)[: rng.choice([1, 16, 32, 45, 64])] + tail for tail in tails]


def steps_of(scheduler, requests, rng):
    arriving = list(requests)
    while arriving or scheduler.waiting or scheduler.running:
        while arriving and rng.random() < 0.4:
            scheduler.add(arriving.pop(0))
        if step := scheduler.next_step():
            yield step
        else:
            assert not scheduler.waiting


@pytest.mark.parametrize("pages", [6, 9, 40])
def test_every_request_reads_its_own_tokens_from_a_crowded_pool(engine, pages):
    """A slot here holds all the tokens up to its own, which is what a key depends on."""
    rng, limits, slots, hints = random.Random(pages), engine.Limits(24, 4, 96, pages), {}, []
    scheduler = engine.Scheduler(limits, stops=[0])
    requests = [engine.Request(prompt, rng.randint(1, 12)) for prompt in branching_prompts(rng, 200)]
    for step in steps_of(scheduler, requests, rng):
        inputs = engine.runner.inputs_of(step, limits)
        written = [request.tokens[: j + 1] for request, start, end in step for j in range(start, end)]
        new_slots = inputs.slots.tolist()
        assert new_slots[len(written) :] == [-1] * (limits.step_tokens - len(written))
        assert len(set(new_slots[: len(written)])) == len(written) <= limits.step_tokens
        slots.update(zip(new_slots, written, strict=False))
        table, prefix = inputs.page_table.tolist(), inputs.shared_prefix.item()
        for row, (request, start, end) in zip(table, step, strict=False):
            assert all(slots[row[j // 16] * 16 + j % 16] == request.tokens[: j + 1] for j in range(end))
            assert prefix <= start
            assert all(row[j // 16] == table[0][j // 16] for j in range(prefix))
        assert {request for request in scheduler.running if request.answer} <= {chunk.request for chunk in step}
        hints.append(prefix)
        scheduler.finish_step(step, [rng.randrange(20) for _ in step])

    assert all(len(each.answer) == each.max_new_tokens or each.answer[-1] == 0 for each in requests)
    assert not any(0 in each.answer[:-1] for each in requests)
    assert any(hints)
    assert any(each.reused for each in requests)
    assert sorted(scheduler.pool.free) == list(range(pages))


@pytest.mark.parametrize(("prompt", "new_tokens"), [(0, 1), (1, 0), (30, 3)])
def test_a_request_that_could_never_run_is_refused(engine, prompt, new_tokens):
    with pytest.raises(ValueError, match="their sum at most 32"):
        engine.Scheduler(engine.Limits(8, 2, 64, pages=2), []).add(engine.Request([1] * prompt, new_tokens))


@torch.no_grad()
def test_tokens_are_those_of_generate_when_pages_are_reused(engine, handle):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, initializer_range=0.1, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).to(str(handle.device)).eval()
    rng, limits = random.Random(0), engine.Limits(24, 3, 96, pages=10)
    scheduler, runner = engine.Scheduler(limits, []), engine.Runner(model, limits)
    requests = [engine.Request(prompt, rng.randint(1, 8)) for prompt in branching_prompts(rng, 12)]
    for step in steps_of(scheduler, requests, rng):
        scheduler.finish_step(step, runner.run(step).argmax(1).tolist())
    ok.functional.shared_handle(handle.device).synchronize()

    assert len(runner.graphs) == (2 if handle.device.kind == "cuda" else 0)
    assert any(each.reused for each in requests)
    for each in requests:
        ids = torch.tensor([each.prompt], device=model.device)
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=each.max_new_tokens)
        assert each.tokens == expected[0].tolist()


SMALL_HEADS = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
REAL_HEADS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 2}
# The two mscales differ, so YaRN changes both the softmax's scale and the length of the rotated channels.
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}


def random_deepseek(device, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "q_lora_rank": 48, "vocab_size": 50}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 128}
    config = transformers.DeepseekV3Config(**sizes | copy.deepcopy(options), initializer_range=0.1, eos_token_id=None)
    model = transformers.DeepseekV3ForCausalLM(config)
    # Norms start as ones and biases as zeros, which would hide one that is misplaced.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(str(device)).eval()


def serve(engine, handle, model):
    """The runner, and the logits of each request's answer."""
    rng, limits = random.Random(0), engine.Limits(24, 3, 96, pages=10)
    scheduler, runner = engine.Scheduler(limits, []), engine.Runner(model, limits)
    answers = {engine.Request(prompt, rng.randint(1, 8)): [] for prompt in branching_prompts(rng, 12)}
    hints = []
    for step in steps_of(scheduler, answers, rng):
        logits = runner.run(step)
        hints.append(runner.inputs.shared_prefix.item())
        scheduler.finish_step(step, logits.argmax(1).tolist())
        for (request, _, end), row in zip(step, logits, strict=True):
            if end >= len(request.prompt):
                answers[request].append(row)
    ok.functional.shared_handle(handle.device).synchronize()
    assert any(hints)
    assert any(each.reused for each in answers)
    return runner, {request: torch.stack(rows).float() for request, rows in answers.items()}


def their_logits(model, request):
    ids = torch.tensor([request.tokens[:-1]], device=model.device)
    return model(ids).logits[0, len(request.prompt) - 1 :].float()


@pytest.mark.parametrize(
    ("options", "gpu_graphs"),
    [
        pytest.param(SMALL_HEADS | {"attention_bias": True}, 2, id="biases"),
        pytest.param(SMALL_HEADS | {"rope_interleave": False}, 2, id="rope-by-halves"),
        pytest.param(SMALL_HEADS | {"q_lora_rank": None}, 2, id="full-rank-queries"),
        pytest.param(REAL_HEADS | {"rope_parameters": YARN}, 2, id="yarn"),
        pytest.param(SMALL_HEADS | EXPERTS | {"topk_group": 1, "num_experts_per_tok": 2}, 0, id="experts"),
    ],
)
@torch.no_grad()
def test_absorbed_deepseek_gives_the_logits_and_tokens_of_transformers(engine, handle, options, gpu_graphs):
    model = random_deepseek(handle.device, **options)
    runner, answers = serve(engine, handle, model)

    assert len(runner.graphs) == (gpu_graphs if handle.device.kind == "cuda" else 0)
    for request, logits in answers.items():
        expected = their_logits(model, request)
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-5)
        assert request.answer == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        pytest.param(torch.float16, {}, id="float16"),
        pytest.param(torch.bfloat16, {}, id="bfloat16"),
        # Every expert is chosen, so that rounding cannot change the choice.
        pytest.param(torch.bfloat16, EXPERTS | {"topk_group": 2, "num_experts_per_tok": 8}, id="bfloat16-experts"),
    ],
)
@torch.no_grad()
def test_absorbed_deepseek_in_16_bits_is_as_accurate_as_transformers(engine, handle, dtype, options):
    """These are the dtypes and head sizes of the latent kernels."""
    reference = random_deepseek(handle.device, **REAL_HEADS, **options, rope_parameters=YARN)
    model = copy.deepcopy(reference).to(dtype)
    model.model.rotary_emb = reference.model.rotary_emb  # its frequencies stay in float32
    _, answers = serve(engine, handle, model)

    expected, theirs = (torch.cat([their_logits(each, request) for request in answers]) for each in (reference, model))
    ours = torch.cat(list(answers.values()))
    assert (ours - expected).norm() <= 2 * (theirs - expected).norm()
