"""Packed documents in Transformers: each as eager gives it alone, on the packed kernels."""

import copy

import pytest
import torch
import transformers as hf
from transformers_helpers import DECODER, DECODERS, SIZES, TOKENS, assert_same_logits, batch, pair, pair_for

import oprkit as ok
from oprkit.torch.compact_mask import Pattern
from oprkit.torch.transformers import attend_in_model, attention, calls, documents, masks

ROWS = [[7, 1, 4], [3, 9]]
LENGTHS = [length for row in ROWS for length in row]
OFFSETS = [0, 7, 8, 12, 15, 24]


def packed(form, device="cpu"):
    ids = batch("none")["input_ids"][:2]
    positions, offsets = torch.cat([torch.arange(n) for n in LENGTHS]).view(2, 12), torch.tensor(OFFSETS)
    by_offsets = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
    collator = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    keywords = {
        "positions": {"input_ids": ids, "position_ids": positions},
        "positions and ones": {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)},
        "offsets": {"input_ids": ids, **by_offsets},
        "false bounds": {"input_ids": ids, **by_offsets, "max_length_q": 2, "max_length_k": 2},
        "collator": collator([{"input_ids": each.tolist()} for each in ids.flatten().split(LENGTHS)]),
    }[form]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in keywords.items()}


def alone(model, ids, lengths=LENGTHS):
    return torch.cat([model(each[None]).logits[0] for each in ids.flatten().split(lengths)])


def results(model, logits):
    """The logits, and the gradient of all parameters as one vector."""
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits.device)
    model.zero_grad()
    (logits.float() * upstream).sum().backward()
    return logits.detach().float(), torch.cat([x.grad.flatten().float() for x in model.parameters()])


def assert_as_if_alone(ours, eager, inputs):
    """In bfloat16 the error may be twice that of eager attention in bfloat16."""
    expected = results(eager, alone(eager, inputs["input_ids"]))
    allowed = [1e-4 * each.norm() for each in expected]
    if ours.dtype != torch.float32:
        rival = copy.deepcopy(eager).to(ours.dtype)
        rivals = results(rival, alone(rival, inputs["input_ids"]))
        allowed = [2 * (x - y).norm() for x, y in zip(rivals, expected, strict=True)]
    for found, wanted, most in zip(results(ours, ours(**inputs).logits.flatten(0, 1)), expected, allowed, strict=True):
        assert (found - wanted).norm() <= most


@pytest.fixture
def kernel_inputs(monkeypatch):
    """The tensors of each call that goes to the op."""
    seen, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *x, **named: seen.append(x[0]) or attend(*x, **named))
    return seen


def assert_packed(inputs):
    assert inputs
    assert all("bias" not in each and each["cu_seqlens_q"].tolist() == OFFSETS for each in inputs)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("form", ["positions", "positions and ones", "offsets", "false bounds", "collator"])
def test_each_way_to_mark_documents(handle, kernel_inputs, form, use_cache):
    ours, eager = pair_for(handle, hf.AutoModelForCausalLM, DECODERS["llama"])
    assert_as_if_alone(ours, eager, packed(form, ours.device) | {"use_cache": use_cache})
    assert_packed(kernel_inputs)


@pytest.mark.parametrize("name", ["gpt2", "gemma2-softcap", "gpt-oss-sinks", "bert"])
def test_learned_positions_windows_sinks_and_encoders(handle, kernel_inputs, name):
    kind = hf.AutoModelForMaskedLM if name == "bert" else hf.AutoModelForCausalLM
    ours, eager = pair_for(handle, kind, DECODERS.get(name) or hf.BertConfig(**SIZES, **TOKENS))
    assert_as_if_alone(ours, eager, packed("offsets", ours.device))
    assert_packed(kernel_inputs)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_gradient_checkpoint_recomputes_the_same_documents(monkeypatch, kernel_inputs, name, reentrant):
    monkeypatch.setattr(Pattern, "additive", lambda _: pytest.fail("the mask was written out"))
    ours, eager = pair(hf.AutoModelForCausalLM, DECODERS[name])
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for module in ours.modules():
        module.training = isinstance(module, hf.GradientCheckpointingLayer)
    assert_as_if_alone(ours, eager, packed("positions") | {"use_cache": False})
    assert_packed(kernel_inputs)


@pytest.mark.parametrize("form", ["positions", "collator"])
def test_a_packed_batch_compiles_whole_onto_the_packed_kernels(handle, form):
    (ours, eager), graphs = pair_for(handle, hf.AutoModelForCausalLM, DECODERS["llama"]), []
    torch.compiler.reset()
    ours.compile(
        fullgraph=True, backend=lambda *x: graphs.append(x[0]) or torch._dynamo.lookup_backend("aot_eager")(*x)
    )
    inputs = packed(form, ours.device)
    assert_as_if_alone(ours, eager, inputs)
    ops = [node.args for node in graphs[0].graph.nodes if "oprkit.attention" in str(node.target)]
    assert [(each[3], each[6] is not None) for each in ops] == [(None, True)] * 2  # no bias, and cu_seqlens_q
    if form == "positions":
        unpacked = inputs | {"position_ids": torch.arange(12, device=ours.device).repeat(2, 1)}
        assert_same_logits(ours, eager, unpacked)


def test_a_compiled_call_with_a_mask_checks_its_positions():
    (ours, eager), inputs = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), packed("positions and ones")
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same_logits(ours, eager, inputs | {"position_ids": torch.arange(12).repeat(2, 1)})
    with torch.no_grad(), pytest.raises(ok.UnsupportedError, match="needs cu_seq_lens_q"):
        ours(**inputs)


@torch.no_grad()
@pytest.mark.parametrize(
    "config",
    [DECODERS["mistral-window"], hf.Llama4TextConfig(**DECODER, attention_chunk_size=3, intermediate_size_mlp=64)],
    ids=["window", "chunks"],
)
@pytest.mark.parametrize("real", ["001111111111", "111111111100", "011110011110"])
def test_documents_in_a_padded_row(config, real):
    ours, eager = pair(hf.AutoModelForCausalLM, config)
    ids, real = batch("none")["input_ids"][:1], torch.tensor([[each == "1" for each in real]])
    lengths = [4, int(real.sum()) - 4]
    positions = torch.zeros_like(ids).masked_scatter(real, torch.cat([torch.arange(n) for n in lengths]))
    found = ours(ids, real.long(), positions).logits[real]
    torch.testing.assert_close(found, alone(eager, ids[real], lengths), atol=2e-4, rtol=0)


@torch.no_grad()
def test_padding_within_a_document_and_a_static_cache():
    (ours, eager), inputs = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), packed("positions")
    cache = {"past_key_values": hf.StaticCache(ours.config, 20)}
    expected = alone(eager, inputs["input_ids"])
    torch.testing.assert_close(ours(**inputs, **cache).logits.flatten(0, 1), expected, atol=2e-4, rtol=0)
    ids, real = inputs["input_ids"][:1, :7], torch.tensor([[1, 0, 1, 1, 1, 0, 1]])
    found = ours(ids, real, torch.tensor([[0, 0, 1, 2, 0, 0, 1]])).logits[real.bool()]
    torch.testing.assert_close(found, alone(eager, ids[real.bool()], [3, 2]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("form", ["positions", "collator"])
def test_a_model_whose_calls_are_not_watched_finds_documents_in_its_attention(monkeypatch, kernel_inputs, form):
    ours, eager = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    for kind in (hf.LlamaForCausalLM, hf.LlamaModel):
        monkeypatch.setattr(kind, "forward", kind.forward.__wrapped__)
    assert_as_if_alone(ours, eager, packed(form))
    assert_packed(kernel_inputs)


def test_offsets_without_a_mask_as_a_vision_tower_gives_them(make):
    qkv, offsets = [make(1, 2, 9, 16) for _ in range(3)], make.ints(0, 4, 9)
    make.assert_same_function(
        lambda *qkv: attend_in_model(None, *qkv, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0],
        lambda *qkv: torch.cat(
            [
                torch.nn.functional.scaled_dot_product_attention(*x)
                for x in zip(*(x.split([4, 5], 2) for x in qkv), strict=True)
            ],
            2,
        ).transpose(1, 2),
        *qkv,
    )


@pytest.mark.parametrize("padding_position", [0, 1])
def test_the_positions_of_left_padding_and_gaps_are_not_documents(padding_position):
    (ours, eager), inputs = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), batch("left")
    real = inputs["attention_mask"].bool()
    positions = torch.where(real, real.cumsum(1) - 1, padding_position)
    assert_same_logits(ours, eager, inputs | {"position_ids": positions}, real)
    skipping = torch.tensor([[2, 3, 4, 4, 4, 5, 9, 10, 11, 20, 21, 22]])
    assert_same_logits(ours, eager, {"input_ids": inputs["input_ids"], "position_ids": skipping})


def test_generation_looks_for_documents_once(monkeypatch):
    (ours, _), looks, read = pair(hf.AutoModelForCausalLM, DECODERS["gemma2-softcap"]), [], documents._read_restarts
    monkeypatch.setattr(documents, "_read_restarts", lambda *x: looks.append(x) or read(*x))
    ours(**batch("left"))
    assert not looks
    ours.generate(**batch("left"), max_new_tokens=3)
    assert len(looks) == 1


@torch.no_grad()
def test_documents_cannot_continue_a_cache():
    (ours, eager), inputs = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), packed("positions")
    cache = hf.DynamicCache(config=ours.config)
    ours(inputs["input_ids"], past_key_values=cache)
    with pytest.raises(ok.UnsupportedError, match="continue a cache"):
        ours(**inputs, past_key_values=cache)
    assert cache.get_seq_length() == 12
    assert_same_logits(ours, eager, batch("none"))


@torch.no_grad()
def test_llama_4_is_packed_only_in_rows_too_short_for_its_temperature():
    def models(floor_scale):
        config = hf.Llama4TextConfig(
            **DECODER, intermediate_size_mlp=64, no_rope_layers=[1, 0], floor_scale=floor_scale
        )
        return pair(hf.AutoModelForCausalLM, config)

    (ours, eager), inputs = models(13), packed("positions")
    torch.testing.assert_close(
        ours(**inputs).logits.flatten(0, 1), alone(eager, inputs["input_ids"]), atol=2e-4, rtol=0
    )
    with pytest.raises(ok.UnsupportedError, match="over 11 tokens"):
        models(12)[0](**inputs)


@torch.no_grad()
def test_a_captured_call_that_cannot_keep_documents_apart_gives_nan(monkeypatch):
    ours, eager = pair(hf.AutoModelForCausalLM, hf.Lfm2Config(**DECODER, layer_types=["conv", "full_attention"]))
    for module in (calls, documents):
        monkeypatch.setattr(module, "is_capturing", lambda _: True)
    inputs = packed("positions")
    assert ours(**inputs).logits.isnan().all()
    assert_same_logits(ours, eager, inputs | {"position_ids": torch.arange(12).repeat(2, 1)})


@pytest.mark.parametrize(
    ("of_q", "of_k", "message"),
    [
        ([0, 12, 30], [0, 12, 30], "must rise from 0 to 24"),
        ([0, 12, 7, 24], [0, 12, 7, 24], "must rise"),
        ([0, 7, 24], [0, 7, 24], "start of each row"),
        ([0, 7, 12, 24], [0, 6, 12, 24], "differs from cu_seq_lens_q"),
        ([0.0, 12.0, 24.0], [0, 12, 24], "must be integer"),
    ],
)
def test_bad_offsets_are_named(of_q, of_k, message):
    ours, _ = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    with pytest.raises(ok.OprkitError, match=message):
        ours(packed("positions")["input_ids"], cu_seq_lens_q=torch.tensor(of_q), cu_seq_lens_k=torch.tensor(of_k))


@torch.no_grad()
def test_a_cache_that_holds_documents_cannot_be_continued():
    ours, _ = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    inputs = packed("positions")
    cache = ours(**inputs, use_cache=True).past_key_values
    with pytest.raises(ok.UnsupportedError, match="left them in this cache"):
        ours(inputs["input_ids"][:, :1], past_key_values=cache)
    with pytest.raises(ok.UnsupportedError, match="left them in this cache"):
        ours.generate(**inputs, max_new_tokens=2)


@pytest.mark.parametrize("form", ["positions", "offsets"])
def test_a_forward_that_a_hook_kept_from_before_is_watched_too(form):
    class Model(hf.GPT2LMHeadModel):
        def forward(self, input_ids, position_ids=None, attention_mask=None, **keywords):
            assert calls.running.call is not None
            return super().forward(input_ids, position_ids=position_ids, attention_mask=attention_mask, **keywords)

    _, eager = pair(hf.AutoModelForCausalLM, DECODERS["gpt2"])
    ours = Model(copy.deepcopy(eager.config)).eval()
    ours.load_state_dict(eager.state_dict())
    ours._old_forward = ours.forward
    ours.forward = lambda **keywords: ours._old_forward(**keywords)
    ours.set_attn_implementation("oprkit")
    assert_as_if_alone(ours, eager, packed(form))


def test_a_model_that_never_asked_warns_and_refuses_what_it_can_see(monkeypatch):
    monkeypatch.setattr(calls, "NAMES", set())  # as if no other test had used this class
    monkeypatch.setattr(masks, "WATCHED", set())
    config = hf.Lfm2Config(**DECODER, layer_types=["conv", "full_attention"])
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.config._attn_implementation = "oprkit"
    with pytest.warns(match="set_attn_implementation"), pytest.raises(ok.UnsupportedError, match="outside attention"):
        model(**packed("positions"))


def test_a_learned_scaling_is_refused():
    ours, _ = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    ours.model.layers[0].self_attn.scaling = torch.nn.Parameter(torch.tensor(0.3))
    with pytest.raises(ok.UnsupportedError, match="scaling requires grad"):
        ours(**batch("none"))
