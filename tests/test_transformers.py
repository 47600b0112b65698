"""`attn_implementation="oprkit"` against "eager"."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch_helpers import plain_attention

import oprkit as ok
import oprkit.torch as okt
from oprkit.torch.compact_mask import CompactMask
from oprkit.torch.transformers import attend_in_model, make_mask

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


def test_a_keyword_that_would_change_the_result_is_refused():
    x = torch.ones(1, 1, 2, 8)
    with pytest.raises(ok.UnsupportedError, match="block_indices"):
        attend_in_model(None, x, x, x, None, block_indices=x)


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
