"""Transformers' mask functions reach the kernels as functions, with no [queries, keys] mask in memory."""

import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint
from torch_helpers import plain_attention, results_and_gradients
from transformers import masking_utils
from transformers_helpers import DECODER, DECODERS, assert_same_logits, batch, pair, pair_for

from oprkit.torch.transformers import attend_in_model, make_mask, masks

CHUNKS = hf.Llama4TextConfig(**DECODER, attention_chunk_size=5, num_local_experts=1, intermediate_size_mlp=64)


@pytest.fixture
def written_out(monkeypatch):
    """The number of queries of each dense mask that oprkit has Transformers make."""
    counts = []

    class Counting:
        def __getattr__(self, name):
            return getattr(masking_utils, name)

        def sdpa_mask(self, *sizes, **options):
            counts.append(sizes[1])
            return masking_utils.sdpa_mask(*sizes, **options)

    monkeypatch.setattr(masks, "masking_utils", Counting())
    return counts


@pytest.mark.parametrize("side", ["left", "holes"])
def test_chunks(handle, written_out, side):
    inputs = batch(side, str(handle.device))
    assert_same_logits(*pair_for(handle, hf.AutoModelForCausalLM, CHUNKS), inputs, inputs["attention_mask"].bool())
    assert not written_out


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_chunks_over_a_cache(written_out, cache):
    (ours, eager), ids = pair(hf.AutoModelForCausalLM, CHUNKS), batch("none")["input_ids"]
    kept = hf.DynamicCache(config=ours.config) if cache == "dynamic" else hf.StaticCache(ours.config, max_cache_len=16)
    logits = [ours(part, past_key_values=kept).logits for part in ids.split([3, 1, 8], 1)]
    torch.testing.assert_close(torch.cat(logits, 1), eager(ids).logits, atol=1e-4, rtol=0)
    assert set(written_out) <= {1}


def test_a_compiled_window_and_its_gradients(monkeypatch):
    models, inputs = pair(hf.AutoModelForCausalLM, DECODERS["mistral-window"]), batch("right")
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    monkeypatch.delattr(masking_utils, "sdpa_mask")
    torch.compiler.reset()
    ours = torch.compile(models[0], fullgraph=True, backend="aot_eager")(**inputs, labels=labels, use_cache=False)
    monkeypatch.undo()
    losses = ours.loss, models[1](**inputs, labels=labels).loss
    torch.testing.assert_close(
        *(torch.autograd.grad(x, [*m.parameters()]) for x, m in zip(losses, models, strict=True))
    )


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_compiled_checkpoint_takes_the_function(is_made_inside):
    function, qkv = masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 1])), torch.randn(3, 2, 2, 9, 16)
    outside = make_mask(2, 9, 9, mask_function=function)

    def layer(qkv):
        mask = make_mask(2, 9, 9, mask_function=function) if is_made_inside else outside
        return checkpoint(lambda x: attend_in_model(None, *x, mask)[0], qkv, use_reentrant=False)

    torch.compiler.reset()
    forms = layer, torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(results_and_gradients(each, [qkv.requires_grad_()]) for each in forms))


IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1], [0, 0, 0, 0, 0, -1, -1, -1, -1]])


@pytest.mark.parametrize(
    ("overlay", "is_traceable"),
    [
        (lambda b, h, i, j: (IMAGES[b, i] == IMAGES[b, j]) & (IMAGES[b, i] >= 0), True),
        (lambda b, h, i, j: torch.gcd(i, j) == 2, False),
        (lambda b, h, i, j: j < i.size(2) // 2, False),
    ],
    ids=["image blocks", "an unknown operation", "the shape of a position"],
)
def test_a_function_that_cannot_be_traced_is_written_out(written_out, overlay, is_traceable):
    function = masking_utils.or_masks(masking_utils.causal_mask_function, overlay)
    mask, qkv = make_mask(2, 9, 9, mask_function=function), torch.randn(3, 2, 2, 9, 16)
    out, _ = attend_in_model(None, *qkv, mask)
    assert written_out == ([] if is_traceable else [9])
    dense = masking_utils.sdpa_mask(2, 9, 9, mask_function=function, allow_is_causal_skip=False)
    torch.testing.assert_close(out, plain_attention(*qkv.transpose(2, 3).double(), dense.double().log()).float())
    assert torch.equal(mask == 0, dense)
