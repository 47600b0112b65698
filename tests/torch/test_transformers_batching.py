"""Transformers' continuous batching, held to its plain `generate` with eager attention."""

import copy
import dataclasses

import pytest
import torch
import transformers as hf
from transformers_helpers import DECODER, DECODERS, SIZES, TOKENS

import oprkit as ok
from oprkit.torch.transformers import for_continuous_batching, paged_attention

FIELDS = {field.name for field in dataclasses.fields(hf.ContinuousBatchingConfig)}
PAGE_SIZE = "page_size" if "page_size" in FIELDS else "block_size"
TAKES_ANY_PAGED_NAME = "paged|sdpa" in hf.AttentionInterface()
NEW_TOKENS = 6


def prompts():
    """More than run at once, some longer than a step, and the last two with the pages of an earlier one."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randint(2, 50, (n,), generator=generator).tolist() for n in (37, 1, 5, 16, 30)]
    return [*drawn, [*drawn[0][:33], 7, 8], drawn[0][:20]]


def build(config, device="cpu", dtype=torch.float32, attention="eager"):
    torch.manual_seed(0)
    choices = {"attn_implementation": attention, "experts_implementation": "eager"}
    model = hf.AutoModelForCausalLM.from_config(copy.deepcopy(config), **choices)
    return model.to(str(device), dtype).eval()


def generate_batch(model, **settings):
    sizes = {PAGE_SIZE: 16, "num_blocks": 64, "max_batch_tokens": 24, "max_requests_per_batch": 4}
    results = model.generate_batch(
        prompts(),
        hf.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        hf.ContinuousBatchingConfig(**sizes | {"use_cuda_graph": False} | settings),
        progress_bar=False,
    )
    assert [result.error for result in results.values()] == [None] * len(prompts())
    return list(results.values())


def assert_greedy(results, eager):
    for prompt, result in zip(prompts(), results, strict=True):
        ids = torch.tensor([prompt], device=eager.device)
        expected = eager.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
        assert result.generated_tokens == expected[0, len(prompt) :].tolist()


@torch.no_grad()
def log_probabilities(model, results):
    """Of the whole vocabulary, at each generated token."""
    rows = []
    for prompt, result in zip(prompts(), results, strict=True):
        ids = torch.tensor([prompt + result.generated_tokens[:-1]], device=model.device)
        rows.append(model(ids).logits[0, len(prompt) - 1 :])
    return torch.cat(rows).float().log_softmax(1).cpu()


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call to the kernels."""
    seen, attend = [], paged_attention.attend

    def record(tensors, options):
        is_capturing = tensors["q"].is_cuda and torch.cuda.is_current_stream_capturing()
        offsets = tensors.get("cu_seqlens_q")
        queries = None if offsets is None or offsets.is_cuda else offsets.diff().tolist()
        seen.append({"is_paged": "page_table" in tensors, "is_captured": is_capturing, "queries": queries})
        return attend(tensors, options)

    monkeypatch.setattr(paged_attention, "attend", record)
    return seen


@pytest.mark.parametrize("name", DECODERS)
def test_greedy_tokens_are_those_of_generate(handle, name, calls):
    eager = build(DECODERS[name], handle.device)
    assert_greedy(generate_batch(for_continuous_batching(eager)), eager)
    assert calls


@pytest.mark.parametrize("name", ["llama", "gemma2-softcap"])
def test_steps_padded_as_for_a_graph(cpu_handle, name):
    """Transformers also pads for a compiled model, which needs no GPU."""
    eager, compiled = build(DECODERS[name]), hf.CompileConfig(backend="eager", mode=None, fullgraph=False)
    settings = {"varlen_compile_config": compiled, "decode_compile_config": compiled}
    with torch.compiler.set_stance("force_eager"):
        results = generate_batch(for_continuous_batching(eager), **settings, kv_padding_interval_size=64)
    assert_greedy(results, eager)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2-softcap"])
def test_cuda_graphs_in_bfloat16(cuda_handle, name, is_async, calls):
    """A near tie may fall either way, so each token is held to float32 on the tokens that really came before it."""
    eager = build(DECODERS[name], cuda_handle.device, torch.bfloat16)
    settings = {"use_cuda_graph": None, "use_async_batching": is_async, "return_logprobs": True}
    results = generate_batch(for_continuous_batching(eager), **settings)
    assert any(call["is_captured"] for call in calls)
    assert [len(result.generated_tokens) for result in results] == [NEW_TOKENS] * len(results)

    exact = log_probabilities(copy.deepcopy(eager).float(), results)
    allowed = 2 * (log_probabilities(eager, results) - exact).abs().max()
    tokens = torch.tensor([token for result in results for token in result.generated_tokens])
    found = torch.tensor([value for result in results for value in result.logprobs])
    expected, (best, second) = exact.gather(1, tokens[:, None])[:, 0], exact.topk(2).values.T
    is_clear = best - second > 2 * allowed
    assert (found - expected).abs().max() <= allowed
    assert is_clear.float().mean() > 0.25
    assert torch.equal(tokens[is_clear], exact.argmax(1)[is_clear])


def test_mixed_steps_read_the_pages_in_place(cpu_handle, calls):
    generate_batch(for_continuous_batching(build(DECODERS["llama"])))
    with_a_decode = [call for call in calls if call["queries"] and 1 in call["queries"]][2:]
    assert all(call["is_paged"] for call in with_a_decode)
    assert any(max(call["queries"]) > 1 for call in with_a_decode)


def test_the_twin_shares_the_weights_and_leaves_the_model_alone(cpu_handle):
    model = build(DECODERS["llama"], attention="oprkit").train()
    twin = for_continuous_batching(model)
    assert (model.config._attn_implementation, model.training) == ("oprkit", True)
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert_greedy(generate_batch(twin), model.eval())


@pytest.mark.skipif(not TAKES_ANY_PAGED_NAME, reason="this Transformers takes no registered name")
def test_an_older_transformers_needs_no_twin(handle, calls):
    model = build(DECODERS["llama"], handle.device, attention="paged|oprkit")
    assert_greedy(generate_batch(model), build(DECODERS["llama"], handle.device))
    assert any(call["is_paged"] for call in calls)


def test_a_model_on_the_cpu_is_not_captured(monkeypatch):
    module, x = build(DECODERS["llama"]).model.layers[0].self_attn, torch.zeros(1, 1, 3, 64)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ok.UnsupportedError, match="use_cuda_graph=False"):
        paged_attention.attend_in_batch(module, x, x, x, None)


def test_the_twin_refuses_other_calls(cpu_handle):
    twin, ids = for_continuous_batching(build(DECODERS["llama"])), torch.tensor([[5, 6, 7]])
    with pytest.raises(ok.UnsupportedError, match="no paged cache"):
        twin(ids)
    with pytest.raises(ok.UnsupportedError, match="no paged cache"):
        twin.generate(ids, max_new_tokens=2)


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        (hf.AutoModel, hf.BertConfig(**SIZES, **TOKENS), "not a decoder"),
        (hf.AutoModelForCausalLM, hf.BloomConfig(hidden_size=16, n_head=2, n_layer=1, **TOKENS), "no position_ids"),
        (hf.AutoModelForCausalLM, hf.GPTNeoConfig(hidden_size=16, num_heads=2, **TOKENS), "of its own"),
        (hf.AutoModelForCausalLM, hf.DiffLlamaConfig(**SIZES, **TOKENS), "attends twice"),
        (hf.AutoModelForCausalLM, hf.Lfm2Config(**DECODER, layer_types=["conv", "full_attention"]), "mixes tokens"),
    ],
    ids=["bert", "bloom", "gpt-neo", "diffllama", "lfm2"],
)
def test_refused_models(kind, config, reason):
    with pytest.raises(ok.UnsupportedError, match=reason):
        for_continuous_batching(kind.from_config(config))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"attention_mask": torch.zeros(1, 1, 3, 3)}, "mask of its own"),
        ({"dropout": 0.1}, "dropout"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_bias": torch.zeros(1, 2, 3, 3)}, "position_bias"),
        ({"sliding_window": 9}, "the cache keeps 5"),
        ({}, "no paged cache"),
    ],
)
def test_refused_layers(keywords, reason):
    module, x = build(DECODERS["mistral-window"]).model.layers[0].self_attn, torch.zeros(1, 1, 3, 64)
    with pytest.raises(ok.UnsupportedError, match=reason):
        paged_attention.attend_in_batch(module, x, x, x, **{"attention_mask": None} | keywords)
