"""Whatever stands in for an argument, a call works or raises an OprkitError."""

import inspect

import numpy as np
import pytest
import torch

import oprkit as ok
import oprkit.torch
from oprkit.torch import flash_attn

JUNK = [None, "text", -1, 2**70, 0.5, float("nan"), [1, 2], {"a": 1}, object(), np.ones((2, 3)), torch.ones(2, 3)]
# These take any truth value, as a Python `if` does.
SWITCHES = {"return_lse", "return_attn_probs", "return_softmax_lse", "deterministic"}
SWITCHES |= {"need_weights", "average_attn_weights", "is_causal"}
LAYOUT = ok.TensorLayout((2, 3), ok.float32)
LAYER = {"num_heads": 2, "embedding_size": 8, "k_size": 8, "v_size": 8}


def attention_calls(front, ones, ints):
    q, cache, tokens = ones((1, 3, 2, 8)), ones((1, 6, 2, 8)), ones((1, 3, 8))
    return {
        "attention": (front.attention, q, q, q),
        "decode_attention": (front.decode_attention, q, cache, cache + 1, ints([2])),
        "conv_bias": (front.conv_bias, ones((1, 2, 4, 4)), ones((2, 2, 1, 1))),
        "multi_head_attention": (front.multi_head_attention, tokens, tokens, tokens),
    }


def functional_calls():
    calls = attention_calls(ok.functional, lambda shape: np.ones(shape, np.float32), np.int32)
    return calls | {
        "relayout": (ok.functional.relayout, np.ones((1, 4, 2, 2), np.float32), "NCHW_NHWC"),
        "run": (ok.functional.run, "Softmax", np.ones((2, 3), np.float32)),
        "shared_handle": (ok.functional.shared_handle, "cpu"),
    }


def torch_calls(needs_grad):
    def ones(shape):
        return torch.ones(shape, requires_grad=needs_grad)

    q, packed, tokens, offsets = ones((1, 3, 2, 8)), ones((3, 2, 8)), ones((3, 1, 8)), torch.tensor([0, 3]).int()
    return attention_calls(oprkit.torch, ones, torch.IntTensor) | {
        "attention_weights": (oprkit.torch.attention_weights, q, q),
        "sdpa": (oprkit.torch.scaled_dot_product_attention, q, q, q),
        "sdpa-3d": (oprkit.torch.scaled_dot_product_attention, packed, packed, packed),
        "module": (oprkit.torch.MultiheadAttention(8, 2).forward, tokens, tokens, tokens),
        "flash_attn_func": (flash_attn.flash_attn_func, q, q, q),
        "flash_attn_varlen_func": (flash_attn.flash_attn_varlen_func, packed, packed, packed, offsets, offsets, 3, 3),
        "flash_attn_with_kvcache": (flash_attn.flash_attn_with_kvcache, q.detach(), q.detach(), q.detach()),
    }


def core_calls():
    handle, array = ok.create_handle("cpu"), np.ones((2, 3), np.float32)
    tensor, softmax = handle.tensor(array), handle.create_operator("Softmax")
    bundle, qkv = (
        ok.WorkspaceBundle(np.zeros(2048, np.uint8), [24]),
        handle.tensor(np.ones((1, 2, 3, 2, 4), np.float32)),
    )
    calls = [
        *[(ok.create_handle, "cpu"), (handle.create_operator, "Softmax"), (handle.tensor, array)],
        *[(handle.empty, LAYOUT), (ok.TensorLayout, (2, 3), ok.float32), (ok.Tensor.from_pointer, 256, LAYOUT, "cpu")],
        *[(tensor.reshape, 6), (tensor.permute, 1, 0), (tensor.broadcast_to, (2, 3)), (tensor.view, LAYOUT)],
        *[(tensor.overlaps, tensor), (tensor.__getitem__, 0), (LAYOUT.try_reshape, 6), (LAYOUT.broadcasts_to, (2, 3))],
        *[(ok.QuantizedS8, 1.0), (ok.QuantizedF8, 1.0), (ok.QuantizedS32, 1.0), (ok.ExecutionPolicy, "naive")],
        *[(ok.WorkspaceBundle, None, [8]), (bundle.get, 0), (bundle.get_tensor, 0, LAYOUT), (bundle.carve, None)],
        *[(softmax, array), (softmax.exec, array, array + 1), (softmax.plan, LAYOUT), (softmax.explain, LAYOUT)],
        *[(softmax.deduce_layout, LAYOUT), (softmax.get_workspace_in_bytes, LAYOUT), (softmax.tune, array)],
        *[(softmax.get_all_algorithms_info, LAYOUT), (softmax.plan(array).bind, array, handle.empty(LAYOUT))],
        (ok.split_qkv, qkv, ok.MHALayout.QKV_INTERLEAVED),
    ]
    return {getattr(call[0], "__qualname__", "call"): call for call in calls}


CALLS = {
    f"{family}-{name}": call
    for family, calls in {
        "core": core_calls(),
        "functional": functional_calls(),
        "torch": torch_calls(needs_grad=False),
        "autograd": torch_calls(needs_grad=True),
    }.items()
    for name, call in calls.items()
}


def spoilt_arguments(function, positional, keywords):
    """Each argument that is given or named in the signature, replaced in turn by each piece of junk."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.default is not each.empty]
    given = inspect.signature(function).bind(*positional, **keywords).arguments
    for junk in JUNK:
        for place in range(len(positional)):
            yield f"argument {place} = {junk!r}", (*positional[:place], junk, *positional[place + 1 :]), keywords
        for name in {each.name for each in parameters} - given.keys() - SWITCHES | keywords.keys():
            yield f"{name} = {junk!r}", positional, keywords | {name: junk}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_junk_raises_no_raw_exception(name, cache):
    function, *positional = CALLS[name]
    keywords = {"param": ok.MultiHeadAttnForward.Param(**LAYER)} if name.endswith("multi_head_attention") else {}
    function(*positional, **keywords)
    raw = []
    for label, arguments, named in spoilt_arguments(function, positional, keywords):
        try:
            function(*arguments, **named)
        except ok.OprkitError:
            pass
        except Exception as error:
            raw.append(f"{label[:40]}: {error!r:.100}")
    assert not raw, "\n".join(raw)


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout_prob"])
def test_a_number_that_wants_a_gradient_is_refused(name):
    q, learned = torch.ones(1, 2, 8, 16, requires_grad=True), torch.nn.Parameter(torch.tensor(0.3))
    calls = [
        lambda: oprkit.torch.attention(q, q, q, **{name: learned}),
        lambda: oprkit.torch.attention_weights(q, q, **{name: learned}),
    ]
    if name == "scale":
        calls.append(lambda: oprkit.torch.scaled_dot_product_attention(q, q, q, scale=learned))
        calls.append(lambda: flash_attn.flash_attn_func(q, q, q, softmax_scale=learned))
    for call in calls:
        with pytest.raises(ok.UnsupportedError, match=f"{name} requires grad"):
            call()


def test_a_scale_in_a_tensor_is_read_at_each_call():
    q, scale = torch.randn(1, 4, 2, 8, generator=torch.Generator().manual_seed(0)), torch.tensor(0.25)
    for value in (0.25, 2.0):
        scale.fill_(value)
        assert torch.equal(oprkit.torch.attention(q, q, q, scale=scale), oprkit.torch.attention(q, q, q, scale=value))


@pytest.mark.parametrize("name", ["attention", "attention_weights", "sdpa", "decode_attention", "conv_bias"])
def test_one_tensor_on_the_meta_device_is_refused(name):
    function, first, second, *others = torch_calls(needs_grad=False)[name]
    with pytest.raises(ok.DeviceMismatchError, match="cpu and meta"):
        function(first, second.to("meta"), *others)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(backend="aot_eager", fullgraph=True)], ids=["", "compiled"]
)
@pytest.mark.parametrize("leftpad", [None, torch.IntTensor([1])], ids=["one op", "left padding"])
def test_a_backward_pass_through_decoding_is_refused(leftpad, wrap):
    q, cache = torch.ones(1, 1, 2, 8, requires_grad=True), torch.ones(1, 6, 2, 8)
    decode = wrap(flash_attn.flash_attn_with_kvcache)
    out = decode(q, cache, 2 * cache, cache_seqlens=torch.IntTensor([3]), cache_leftpad=leftpad)
    assert torch.equal(out, 2 * q)
    with pytest.raises(ok.UnsupportedError, match="is for inference"):
        out.sum().backward()
