"""A bias on packed sequences is indexed by position. One that looks indexed by token gets a warning."""

import warnings

import pytest
import torch
from torch_helpers import plain_attention

import oprkit.torch as okt
from oprkit import functional


def packed(make, *offsets, grad=False):
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), make.ints(*offsets))
    return {name: make(offsets[-1], 2, 16, grad=grad) for name in "qkv"} | lengths


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in caught if "top-left" in str(each.message)]


@pytest.mark.parametrize(("front", "tokens"), [("operator", 11), ("functional", 12), ("torch", 13)])
def test_each_sequence_reads_the_corner_and_one_warning_says_so(handle, make, front, tokens):
    def on_operator(**arrays):
        return torch.from_dlpack(handle.create_operator("FusedAttn")(**arrays).out)

    attention = {"operator": on_operator, "functional": functional.attention, "torch": okt.attention}[front]
    given, bias, outs = packed(make, 0, 4, tokens, grad=front == "torch"), make(tokens, tokens, grad=False), []

    def twice():
        for _ in range(2):
            outs.append(attention(**given, bias=bias))
            if front == "torch":
                outs[-1].sum().backward()

    (message,) = warnings_of(twice)
    assert f"[{tokens}, {tokens}], as long as all 2 packed sequences together" in message
    second = (given[name][None, 4:].cpu().double() for name in "qkv")
    make.assert_close(outs[-1][4:], plain_attention(*second, bias[:-4, :-4].cpu().double())[0])


@pytest.mark.parametrize(
    ("shape", "offsets", "longest", "warns"),
    [
        ((10, 10), (0, 4, 10), 6, True),
        ((1, 2, 10, 10), (0, 4, 10), None, True),
        ((10,), (0, 4, 10), None, True),
        ((10, 10), (0, 10), None, False),
        ((10, 10), (0, 0, 10), 10, False),
        ((6, 6), (0, 4, 10), None, False),
        ((6, 10), (0, 4, 10), None, False),
        ((16, 16), (0, 4, 10), 6, False),
        ((2, 1, 10, 10), (0, 4, 10), None, False),
        ((2, 1, 1), (0, 4, 10), None, False),
    ],
)
def test_only_a_bias_that_spans_the_tokens_warns(handle, make, shape, offsets, longest, warns):
    operator = handle.create_operator("FusedAttn", max_seqlen_q=longest, max_seqlen_k=longest)
    assert len(warnings_of(lambda: operator(**packed(make, *offsets), bias=make(*shape, grad=False)))) == warns


@pytest.mark.parametrize(
    ("offsets", "longest", "ends", "warns"),
    [
        ((0, 4, 10), None, range(1, 11), False),
        ((0, 4, 10), 6, range(1, 11), False),
        ((0, 4, 10), 10, [1, 2, 3, 4, 1, 2, 3, 4, 5, 6], True),
        ((0, 10), 10, range(1, 11), False),
    ],
)
def test_key_windows_that_span_the_tokens_are_by_token_unless_a_hint_is_as_long(
    handle, make, offsets, longest, ends, warns
):
    given, windows = packed(make, *offsets), make.ints(*[0] * 10, *range(1, 11)).view(2, 10)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = functional.attention(**given, key_windows=windows, max_seqlen_q=longest)
    assert sum("key_windows is [2, 10]" in str(each.message) for each in caught) == warns
    last = slice(offsets[-2], None)
    hidden = torch.arange(10 - last.start) >= torch.tensor(ends)[last, None]
    bias = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf).double()
    make.assert_close(out[last], plain_attention(*(given[name][None, last].cpu().double() for name in "qkv"), bias)[0])
