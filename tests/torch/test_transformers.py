"""`attn_implementation="oprkit"` against "eager"."""

import numpy as np
import pytest
import torch
import transformers as hf
from survey.compare import tiny_eager
from survey.models import build
from torch_helpers import plain_attention
from transformers_helpers import DECODERS, SIZES, TOKENS, WHISPER, assert_same_logits, batch, pair, pair_for

import oprkit as ok
from oprkit.torch.compact_mask import CompactMask
from oprkit.torch.transformers import attend_in_model, make_mask


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert-window"])
def test_logits_with_padding(handle, name, side):
    kind, config = hf.AutoModelForCausalLM, DECODERS.get(name)
    if config is None:
        kind = hf.AutoModelForMaskedLM
        config = (
            hf.BertConfig(**SIZES, **TOKENS)
            if name == "bert"
            else hf.ModernBertConfig(**SIZES, **TOKENS, local_attention=6, cls_token_id=1, sep_token_id=1)
        )
    inputs = batch(side, str(handle.device))
    assert_same_logits(*pair_for(handle, kind, config), inputs, inputs["attention_mask"].bool())


def test_vit_and_whisper(handle):
    vit = hf.ViTConfig(**SIZES, image_size=32, patch_size=8, num_labels=40, initializer_range=0.1)
    pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(str(handle.device))
    assert_same_logits(*pair_for(handle, hf.AutoModelForImageClassification, vit), {"pixel_values": pixels})
    whisper = hf.WhisperConfig(
        **WHISPER, d_model=128, num_mel_bins=32, max_source_positions=16, vocab_size=50, pad_token_id=0, init_std=0.1
    )
    inputs = {"input_features": pixels[0], "decoder_input_ids": batch("none", pixels.device)["input_ids"]}
    assert_same_logits(*pair_for(handle, hf.AutoModelForSpeechSeq2Seq, whisper), inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("name", DECODERS)
def test_cached_generation_gives_the_greedy_tokens(handle, name, side, cache):
    ours, eager = pair(hf.AutoModelForCausalLM, DECODERS[name], str(handle.device))
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    found = ours.generate(**batch(side, ours.device), **options, cache_implementation=cache, disable_compile=True)
    expected = eager.generate(**batch(side, ours.device), **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_a_cache_continued_in_chunks_and_single_tokens(handle, name):
    (ours, eager), inputs = pair_for(handle, hf.AutoModelForCausalLM, DECODERS[name]), batch("left", str(handle.device))
    cache = hf.DynamicCache(config=ours.config)
    with torch.no_grad():
        expected = eager(**inputs).logits
        for first, end in ((0, 6), (6, 11), (11, 12)):
            logits = ours(
                inputs["input_ids"][:, first:end], inputs["attention_mask"][:, :end], past_key_values=cache
            ).logits
            real = inputs["attention_mask"][:, first:end].bool()
            tolerance = 1e-4 if ours.dtype == torch.float32 else 0.03
            assert (logits - expected[:, first:end])[real].abs().max() <= tolerance * expected.abs().max()


def test_a_left_padded_batch_compiles_whole_and_keeps_its_mask(handle):
    (ours, eager), inputs = (
        pair_for(handle, hf.AutoModelForCausalLM, DECODERS["llama"]),
        batch("left", str(handle.device)),
    )
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same_logits(ours, eager, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("llama", "right"), ("mistral-window", "left")])
def test_plain_padding_builds_no_quadratic_mask(name, side):
    (ours, _), masks = pair(hf.AutoModelForCausalLM, DECODERS[name]), []
    ours.model.layers[0].register_forward_pre_hook(
        lambda _, args, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    ours(**batch(side, length=40))
    (mask,) = masks
    assert isinstance(mask, CompactMask)
    assert mask.kept_keys is None if side == "right" else mask.kept_keys.shape == (3, 1, 1, 40)


def test_packed_sequences_returned_weights_and_gradients():
    ours, eager = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    ids, positions = batch("none")["input_ids"], torch.arange(12)[None] % 7
    results = [
        model(ids, position_ids=positions, labels=ids, use_cache=False, output_attentions=True)
        for model in (ours, eager)
    ]
    torch.testing.assert_close(results[0].attentions, results[1].attentions)
    gradients = [
        torch.autograd.grad(x.loss, list(model.parameters())) for x, model in zip(results, (ours, eager), strict=True)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["bloom", "mpt", "doge", "splinter"])
def test_models_that_compute_with_their_mask_or_do_not_say_if_they_are_causal(family, side):
    ours, eager = (
        hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **SIZES, **TOKENS), attn_implementation=name).eval()
        for name in ("oprkit", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    inputs = batch(side)
    torch.testing.assert_close(
        *(model(**inputs)[0][inputs["attention_mask"].bool()] for model in (ours, eager)), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_layers_that_share_a_mask_may_differ_in_anything(make):
    mask = make_mask(
        2, 1, 9, 8, attention_mask=torch.ones(2, 9, dtype=torch.bool, device=make.device), device=make.device
    )
    for heads, scaling, softcap in [(2, 0.1, None)] * 4 + [(2, 0.3, None), (2, 0.3, 1.0), (1, 0.3, 1.0), (1, 0.3, 1.0)]:
        qkv = make(2, 2, 1, 16), make(2, heads, 9, 16), make(2, heads, 9, 16)
        out, _ = attend_in_model(None, *qkv, mask, scaling=scaling, softcap=softcap)
        make.assert_close(
            out, plain_attention(*(x.transpose(1, 2).cpu().double() for x in qkv), scale=scaling, softcap=softcap)
        )


@pytest.mark.parametrize("name", ["block_indices", "sinks", "never_heard_of"])
def test_an_unknown_keyword_that_holds_a_tensor_is_refused(name):
    x = torch.ones(1, 1, 2, 8)
    for value in (x, [x], {"inner": (1, x)}):
        with pytest.raises(ok.UnsupportedError, match=name):
            attend_in_model(None, x, x, x, None, **{name: value})
    assert torch.equal(attend_in_model(None, x, x, x, None, **{name: None}, a_flag=True)[0], x.transpose(1, 2))


def test_the_keywords_of_trainers_and_tokenizers_pass():
    inputs = batch("right")
    ids, places = inputs["input_ids"], torch.arange(12)
    extras = {"labels": ids, "shift_labels": ids, "num_items_in_batch": torch.tensor(9), "token_type_ids": 0 * ids}
    models = pair(hf.AutoModelForCausalLM, DECODERS["llama"])
    losses = [model(**inputs, **extras, position_ids=places[None], cache_position=places).loss for model in models]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)


def test_sparse_indices_hide_the_other_keys(make):
    qkv, indices = [make(1, 2, 3, 16) for _ in range(3)], make.ints([[0, -1], [1, 1], [2, 0]])
    hidden = torch.tensor([[0, 1, 1], [1, 0, 1], [0, 1, 0]]) * -1e9
    make.assert_same_function(
        lambda *qkv: attend_in_model(None, *qkv, None, indices=indices)[0],
        lambda *qkv: plain_attention(*(x.transpose(1, 2) for x in qkv), hidden),
        *qkv,
    )


@pytest.mark.parametrize("rows", [(1, 3, 3), (3, 1, 1)])
def test_a_batch_of_one_is_broadcast(make, rows):
    make.assert_same_function(
        lambda *qkv: attend_in_model(None, *qkv, None)[0],
        lambda *qkv: plain_attention(*(x.expand(3, -1, -1, -1).transpose(1, 2) for x in qkv)),
        *(make(each, 2, 5, 16) for each in rows),
    )


def test_a_mask_narrower_than_the_keys_is_an_error():
    q, k = torch.ones(1, 1, 3, 8), torch.ones(1, 1, 5, 8)
    for mask in (make_mask(1, 3, 3), torch.zeros(1, 1, 3, 3)):
        with pytest.raises(ok.ArgumentError, match=r"attention_mask is \[1, 1, 3, 3\].* 5 keys"):
            attend_in_model(None, q, k, k, mask)


def hide_a_key_in_place(mask):
    mask[:, :, 2:, 1] = torch.finfo(mask.dtype).min
    return mask


def hide_a_key_through_a_view(mask):
    mask[:, :, 2:].select(3, 1).fill_(-1e9)
    return mask


COMPUTATIONS = {
    "add": lambda mask: torch.arange(12.0) / 4 + mask,
    "compare": lambda mask: torch.where(mask == 0, torch.arange(12.0) / 4, -1e9),
    "extend": lambda mask: torch.cat([mask, mask], -1)[..., 12:] * 0.5,
    "repeat": lambda mask: mask.repeat(1, 2, 1, 1),
    "assign": hide_a_key_in_place,
    "view": hide_a_key_through_a_view,
    "check the type": lambda mask: mask + torch.arange(12.0) if isinstance(mask, torch.Tensor) else mask,
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "inference") for name in COMPUTATIONS] + [(name, "compiled") for name in ("add", "compare", "assign")],
)
def test_a_layer_may_compute_with_its_mask(name, mode):
    def compute(_, positional, keywords):
        return positional, keywords | {"attention_mask": COMPUTATIONS[name](keywords["attention_mask"])}

    (ours, eager), inputs = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), batch("right")
    for model in (ours, eager):
        model.model.layers[1].register_forward_pre_hook(compute, with_kwargs=True)
    if mode == "compiled":
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="eager")
    with torch.inference_mode(mode == "inference"):
        assert_same_logits(ours, eager, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_generation_hands_its_masks_to_a_compiled_step(name):
    (ours, eager), options = pair(hf.AutoModelForCausalLM, DECODERS[name]), {"max_new_tokens": 4, "do_sample": False}
    compiling = hf.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    found = ours.generate(**batch("left"), **options, cache_implementation="static", compile_config=compiling)
    assert torch.equal(found, eager.generate(**batch("left"), **options))


def test_layers_compiled_one_by_one_keep_their_mask_compact():
    (ours, eager), inputs, masks = pair(hf.AutoModelForCausalLM, DECODERS["llama"]), batch("left"), []
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
        layer.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    assert_same_logits(ours, eager, inputs, inputs["attention_mask"].bool())
    assert masks[0].written_out is None


@torch.no_grad()
def test_a_compiled_model_that_checks_and_extends_its_mask():
    eager, config, inputs = tiny_eager("deepseek_v4")
    ours, ids = build(type(eager), config, "oprkit"), inputs["text"]["input_ids"]
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(ours, backend="eager")(ids)[0], eager(ids)[0], atol=1e-3, rtol=0)


def pretrained(kind, name):
    return [kind.from_pretrained(name, attn_implementation=each, dtype=torch.float32) for each in ("oprkit", "eager")]


TEXTS = ["The capital of France is", "Attention lets every token look at every other one, and"]


@pytest.mark.download
def test_pretrained_bert():
    name = "google-bert/bert-base-uncased"
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert_same_logits(*pretrained(hf.AutoModelForMaskedLM, name), inputs, inputs["attention_mask"].bool())


@pytest.mark.download
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_decoders(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs, models = tokenizer(TEXTS, padding=True, return_tensors="pt"), pretrained(hf.AutoModelForCausalLM, name)
    assert_same_logits(*models, inputs, inputs["attention_mask"].bool())
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=16, do_sample=False) for model in models))


@pytest.mark.download
def test_pretrained_vit():
    from skimage import data

    pixels = torch.nn.functional.interpolate(torch.tensor(data.chelsea()).permute(2, 0, 1)[None] / 127.5 - 1, 224)
    assert_same_logits(
        *pretrained(hf.AutoModelForImageClassification, "google/vit-base-patch16-224"), {"pixel_values": pixels}
    )


@pytest.mark.download
def test_pretrained_whisper():
    name, chirp = "openai/whisper-tiny", np.sin(np.linspace(0, 90, 32000) ** 2)
    features = hf.AutoFeatureExtractor.from_pretrained(name)(
        chirp, sampling_rate=16000, return_tensors="pt"
    ).input_features
    models = pretrained(hf.AutoModelForSpeechSeq2Seq, name)
    tokens = [model.generate(features, max_new_tokens=12, language="en") for model in models]
    assert torch.equal(*tokens)
    assert_same_logits(*models, {"input_features": features, "decoder_input_ids": tokens[0]})
