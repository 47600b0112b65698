"""Bad values on the device: rows that depend on them are NaN, the others right, and the error names the sequence."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_close,
    backward_arguments,
    decode_inputs,
    each_policy,
    ints,
    layer_inputs,
    layer_param,
    on,
    on_gpu,
    qkv,
    reference,
)

import oprkit as ok
import oprkit.torch as okt

DENSE = qkv(3, 150, 150)
PACKED = {name: array[0] for name, array in qkv(1, 300, 300).items()}
PAGED = {"q": DENSE["q"]} | {name: DENSE[name].reshape(15, 30, 2, 64) for name in "kv"}
BOXED = {"q": DENSE["q"]} | {name: qkv(15, 1, 32)[name] for name in "kv"}
LENGTHS, OFFSETS, TABLE = ints(150, 90, 70), ints(0, 30, 230, 300), ints(*range(15)).reshape(3, 5)
BAD_TABLE = np.where(TABLE == 6, 15, TABLE).astype(np.int32)
BOTH_OFFSETS = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}

# The good arguments, what spoils sequence 1 of them, and the word that the error has.
ATTENTION_FAULTS = {
    "negative keys": (DENSE | {"seqlens_k": LENGTHS}, {"seqlens_k": ints(150, -5, 70)}, "seqlens"),
    "too many queries": (DENSE | {"seqlens_q": LENGTHS}, {"seqlens_q": ints(150, 151, 70)}, "seqlens"),
    "over the hints": (PACKED | BOTH_OFFSETS, {"max_seqlen_q": 100, "max_seqlen_k": 100}, "max_seqlen"),
    "over the hint for queries": (PACKED | BOTH_OFFSETS, {"max_seqlen_q": 199}, "max_seqlen"),
    "over the hint for keys": (PACKED | BOTH_OFFSETS, {"max_seqlen_k": 100}, "max_seqlen"),
    "padded, over a hint": (DENSE | {"seqlens_k": ints(9, 101, 100)}, {"max_seqlen_k": 100}, "max_seqlen"),
    "page of 30": (PAGED | {"seqlens_k": LENGTHS, "page_table": TABLE}, {"page_table": BAD_TABLE}, "page_table"),
    "page of 32": (BOXED | {"seqlens_k": LENGTHS, "page_table": TABLE}, {"page_table": BAD_TABLE}, "page_table"),
}


def split(changes):
    """Into arrays and fields of the Param."""
    arrays = {name: value for name, value in changes.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in changes.items() if name not in arrays}


def assert_only_spoiled(actual, expected, rows, label):
    actual, expected = (np.array(each, np.float64) for each in (actual, expected))
    assert np.isnan(actual[rows]).all(), label
    actual[rows] = expected[rows]
    assert_close(actual, expected, 1e-2)


def assert_reported_once(handle, words, sequence=1):
    with pytest.raises(ok.ArgumentError, match=rf"sequence {sequence}: [^;]*{words}") as raised:
        handle.synchronize()
    assert str(raised.value).count("sequence ") == str(raised.value).count(f"sequence {sequence}:")
    handle.synchronize()


@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_forward_spoils_only_the_bad_sequence(cuda_handle, fault):
    good, changes, words = ATTENTION_FAULTS[fault]
    (bad, fields), expected = split(changes), reference(**good)
    rows = np.s_[30:230] if good["q"].ndim == 3 else np.s_[1]
    operator, inputs = cuda_handle.create_operator("FusedAttn", **fields), on(cuda_handle, good | bad)
    for policy in each_policy(operator, **inputs):
        result = operator(**inputs, out=cuda_handle.tensor(np.ones_like(good["q"])))
        assert_only_spoiled(result.out.numpy(), expected.out.numpy(), rows, policy)
        lse = (each.lse.numpy().swapaxes(-1, -2) for each in (result, expected))
        assert_only_spoiled(*lse, rows, policy)
        assert_reported_once(cuda_handle, words)


@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_backward_spoils_only_the_bad_sequence(cuda_handle, fault):
    good, changes, words = ATTENTION_FAULTS[fault]
    bad, fields = split(changes)
    operator = cuda_handle.create_operator("FusedAttnBackward", **fields)
    arguments = backward_arguments(operator, good, reference(**good), good["q"])
    expected, inputs = reference("FusedAttnBackward", **arguments), on(cuda_handle, arguments | bad)
    rows = np.s_[30:230] if good["q"].ndim == 3 else np.s_[1]
    for policy in each_policy(operator, **inputs):
        result = operator(**inputs)
        for name in ("dq",) if "page_table" in good else ("dq", "dk", "dv"):
            assert_only_spoiled(getattr(result, name).numpy(), getattr(expected, name).numpy(), rows, (policy, name))
        assert_reported_once(cuda_handle, words)


@pytest.mark.parametrize(
    ("offsets", "good"),
    [((0, 100, 10**6, 230, 300), [(0, 100), (230, 300)]), ((0, 100, 130, 0, 0), [(0, 100), (100, 130)])],
    ids=["far out", "padded with zeros"],
)
def test_a_bad_offset_spoils_every_row_but_those_of_good_sequences(cuda_handle, offsets, good):
    out, dq = np.full((2, *PACKED["q"].shape), np.nan)
    backward = cuda_handle.create_operator("FusedAttnBackward")
    for rows in (slice(*each) for each in good):
        alone = {name: array[None, rows] for name, array in PACKED.items()}
        arguments = backward_arguments(backward, alone, forward := reference(**alone), alone["q"])
        out[rows], dq[rows] = forward.out.numpy(), reference("FusedAttnBackward", **arguments).dq.numpy()
    arrays, lost = PACKED | dict.fromkeys(BOTH_OFFSETS, ints(*offsets)), np.isnan(out[:, 0, 0])
    operator = cuda_handle.create_operator("FusedAttn")
    for policy in each_policy(operator, **on(cuda_handle, arrays)):
        forward = operator(**on(cuda_handle, arrays))
        assert_only_spoiled(forward.out.numpy(), np.nan_to_num(out), lost, policy)
    inputs = on(cuda_handle, backward_arguments(backward, arrays, forward, PACKED["q"]))
    for policy in each_policy(backward, **inputs):
        assert_only_spoiled(backward(**inputs).dq.numpy(), np.nan_to_num(dq), lost, policy)
    with pytest.raises(ok.ArgumentError, match="seqlens"):
        cuda_handle.synchronize()


def test_weights_spoil_only_the_bad_sequence(cuda_handle):
    good = {"q": DENSE["q"], "k": DENSE["k"], "seqlens_k": LENGTHS}
    operator, inputs = (
        cuda_handle.create_operator("AttnWeights"),
        on(cuda_handle, good | {"seqlens_k": ints(150, 151, 70)}),
    )
    for policy in each_policy(operator, **inputs):
        assert_only_spoiled(
            operator(**inputs).weights.numpy(), reference("AttnWeights", **good).weights.numpy(), 1, policy
        )
        assert_reported_once(cuda_handle, "seqlens")


def test_the_layer_spoils_only_the_bad_sequence(cuda_handle):
    param = layer_param(attn_mask_type="CUDNN_STYLE_MASK", tensor_combination_type="ONLY_MASK", training=False)
    arrays, windows = layer_inputs(param, dtype=ok.float16), (*[0] * 5, *[7] * 5)
    expected = reference("MultiHeadAttn", param, **arrays, attn_mask=ints(*windows, 5, 5, 7, 7)).out
    operator = cuda_handle.create_operator("MultiHeadAttn", param)
    inputs = on(cuda_handle, arrays | {"attn_mask": ints(*windows, 5, 5, 7, 8)})
    for policy in each_policy(operator, **inputs):
        assert_only_spoiled(operator(**inputs).out.numpy(), expected.numpy(), 1, policy)
        assert_reported_once(cuda_handle, "seqlens")


DECODE_TABLE = ints(*range(60)).reshape(3, 20)
DECODE_FAULTS = {
    "full": ({"cache_seqlens": ints(40, 320, 7)}, "cache_seqlens"),
    "negative": ({"cache_seqlens": ints(40, -1, 7), "allow_idle": False}, "cache_seqlens"),
    "page that is read": ({"page_table": np.where(DECODE_TABLE == 23, 60, DECODE_TABLE)}, "page_table"),
    "page that is written": ({"page_table": np.where(DECODE_TABLE == 38, -1, DECODE_TABLE)}, "page_table"),
    "value page": ({"v_page_table": np.where(DECODE_TABLE == 23, -7, DECODE_TABLE)}, "v_page_table"),
    "beam": ({"cache_indirection": np.tile(ints(0, 1, 0)[:, None, None], 320)}, "cache_indirection"),
}


@pytest.mark.parametrize("fault", DECODE_FAULTS)
def test_decoding_spoils_only_the_bad_sequence(cuda_handle, fault):
    good = decode_inputs([40, 300, 7], capacity=320, page=16) | {"page_table": DECODE_TABLE}
    (bad, fields), words = split(DECODE_FAULTS[fault][0]), DECODE_FAULTS[fault][1]
    expected = reference("DecodeAttn", **{name: array.copy() for name, array in good.items()})
    operator = cuda_handle.create_operator("DecodeAttn", **fields)
    for policy in each_policy(operator, **on(cuda_handle, good | bad)):
        result = operator(**on(cuda_handle, good | bad))
        assert_only_spoiled(result.out.numpy(), expected.out.numpy(), 1, policy)
        assert_reported_once(cuda_handle, words)


def test_a_negative_length_is_refused_on_the_cpu_when_no_row_may_be_idle(cpu_handle):
    with pytest.raises(ok.ArgumentError, match=r"cache_seqlens\[1\] is -1"):
        cpu_handle.create_operator("DecodeAttn", allow_idle=False)(**decode_inputs([40, -1]))


def test_a_faulted_call_leaves_later_ones_right(cuda_handle):
    operator = cuda_handle.create_operator("FusedAttn", causal=True)
    arrays = {name: array[0] for name, array in qkv(1, 3000, 3000, heads=8).items()}
    good = arrays | dict.fromkeys(BOTH_OFFSETS, ints(0, 1000, 2000, 3000))
    expected = operator(**on(cuda_handle, good)).out.numpy()
    for offsets in (ints(0, 2900, 20, 3000), ints(2**31 - 1, -9, 2990, 4000), ints(3000, 0, 3000, 0)):
        operator(**on(cuda_handle, good | {"cu_seqlens_q": offsets}))
        assert operator(**on(cuda_handle, good)).out.numpy().tobytes() == expected.tobytes()
        with pytest.raises(ok.ArgumentError, match="seqlens"):
            cuda_handle.poll()


def through_torch(fault):
    """A call that spoils sequence 1, and the rows of that sequence."""
    if fault == "long sequence":
        inputs = on_gpu(PACKED | BOTH_OFFSETS)
        return lambda front: front.attention(**inputs, max_seqlen_q=100, max_seqlen_k=100), np.s_[30:230]
    if fault == "one query, negative length":
        inputs = on_gpu(qkv(3, 1, 99) | {"seqlens_k": ints(5, -1, 99)})
        return lambda front: front.attention(**inputs), 1
    inputs = on_gpu(
        decode_inputs([40, 300, 7], capacity=320, page=16) | {"page_table": DECODE_TABLE} | DECODE_FAULTS[fault][0]
    )
    return lambda front: front.decode_attention(**inputs), 1


@pytest.mark.parametrize("front", [okt, ok.functional], ids=["torch", "functional"])
@pytest.mark.parametrize("fault", ["long sequence", "one query, negative length", "full", "page that is read"])
def test_a_later_call_raises_once_the_device_has_seen_it_and_never_waits(cuda_handle, front, fault):
    (spoil, rows), good = through_torch(fault), on_gpu(qkv())
    expected = front.attention(**good)
    spoil(front)
    with pytest.raises(ok.ArgumentError, match="sequence 1"):
        ok.functional.shared_handle("cuda").synchronize()

    torch.cuda._sleep(1_000_000_000)
    out = spoil(front)
    early = front.attention(**good)
    assert not torch.cuda.current_stream().query(), "a call waited for the device"
    torch.cuda.synchronize()
    with pytest.raises(ok.ArgumentError, match="sequence 1"):
        front.attention(**good)
    assert out[rows].isnan().all()
    assert out.isnan().sum() == out[rows].numel()
    assert torch.equal(early, expected)
    assert torch.equal(front.attention(**good), expected)


def test_poll_finds_a_fault_of_a_replayed_graph(cuda_handle):
    shared, inputs = ok.functional.shared_handle("cuda"), on_gpu(DENSE | {"seqlens_k": LENGTHS})
    okt.attention(**inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = okt.attention(**inputs)
    inputs["seqlens_k"][2] = 151
    graph.replay()
    assert out[2].isnan().all()
    cuda_handle.poll()  # each handle hears only of its own calls
    with pytest.raises(ok.ArgumentError, match="sequence 2"):
        shared.poll()
    shared.poll()


def test_poll_has_nothing_to_find_on_the_cpu(cpu_handle):
    with pytest.raises(ok.ArgumentError, match="sequence 1"):
        cpu_handle.create_operator("FusedAttn")(**DENSE, seqlens_k=ints(150, 151, 70))
    assert cpu_handle.poll() is None
