import linecache
import sys

import numpy as np
import torch
from hypothesis import strategies as st

import oprkit as ok
from oprkit.opr.core.tuning.samples import keep_views


def normal(*shape, dtype=ok.float16, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype.storage)


def floats(*shape, seed=0):
    return normal(*shape, dtype=ok.float32, seed=seed)


def ints(*values):
    return np.array(values, np.int32)


def qkv(batch=2, queries=5, keys=7, heads=2, size=64, dtype=ok.float16):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: normal(batch, n, heads, size, dtype=dtype, seed=ord(name)) for name, n in lengths.items()}


def in_form(form, arrays, lengths, paged_lengths):
    """Dense q, k and v as they are, padded or packed to the `lengths` of "q" and "k", or in shuffled pages of 16."""
    if form == "padded":
        return arrays | {f"seqlens_{side}": each for side, each in lengths.items()}
    if form == "packed":
        arrays = {name: np.concatenate(x)[: lengths[name.replace("v", "k")].sum() + 9] for name, x in arrays.items()}
        return arrays | {f"cu_seqlens_{side}": ints(0, *each.cumsum()) for side, each in lengths.items()}
    if form == "paged":
        batch, keys, *token = arrays["k"].shape
        pools = {name: arrays[name][:, : keys // 16 * 16].reshape(-1, 16, *token) for name in "kv"}
        table = np.random.default_rng(0).permutation(len(pools["k"])).astype(np.int32).reshape(batch, -1)
        return arrays | pools | {"page_table": table, "seqlens_k": paged_lengths}
    return arrays


def in_drawn_form(draw, dense):
    """For a Hypothesis strategy: each side of dense q, k and v in any storage, with any lengths."""
    arrays, batch = dict(dense), len(dense["q"])

    def lengths(most):
        return ints(*draw(st.lists(st.integers(0, most), min_size=batch, max_size=batch)))

    for side, names in (("q", "q"), ("k", "kv")):
        most = dense[side].shape[1]
        storage = draw(st.sampled_from(("dense", "padded", "packed", *["paged"] * (side == "k"))))
        if storage == "packed":
            arrays |= {name: arrays[name].reshape(-1, *arrays[name].shape[2:]) for name in names}
            arrays[f"cu_seqlens_{side}"] = ints(0, *lengths(most).cumsum())
        elif storage != "dense":
            arrays[f"seqlens_{side}"] = lengths(most)
        if storage == "paged":
            arrays["page_table"] = lengths(batch - 1)[:, None]
    return arrays


def on(handle, arrays):
    return {name: handle.tensor(array) for name, array in arrays.items()}


def on_keeping_views(operator, tensors):
    """`on` the operator's handle, with latent values still a view of their keys."""
    return keep_views(type(operator), tensors, on(operator.handle, tensors))


def on_gpu(arrays):
    return {name: torch.tensor(array, device="cuda") for name, array in arrays.items()}


def decode_inputs(lengths, capacity=None, page=None, heads=4, kv_heads=2, size=64, dtype=ok.float16, appended=True):
    batch, capacity = len(lengths), capacity or max(lengths) // 48 * 48 + 96
    slots = (batch * capacity // page, page) if page else (batch, capacity)
    arrays = {"q": normal(batch, 1, heads, size, dtype=dtype), "cache_seqlens": ints(*lengths)}
    for name in "kv":
        arrays[f"{name}_cache"] = normal(*slots, kv_heads, size, dtype=dtype, seed=ord(name))
        if appended:
            arrays[name] = normal(batch, 1, kv_heads, size, dtype=dtype, seed=ord(name))
    if page:
        arrays["page_table"] = np.random.default_rng(0).permutation(slots[0]).astype(np.int32).reshape(batch, -1)
    return arrays


def reference(operator="FusedAttnForward", param=None, **arrays):
    return ok.create_handle("cpu").create_operator(operator, param)(**arrays)


def assert_close(actual, expected, tolerance=4e-3):
    actual, expected = (
        np.asarray(x.numpy() if isinstance(x, ok.Tensor) else x, np.float64) for x in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def each_algorithm(operator, *positional, **keywords):
    """Pins each available algorithm in turn."""
    for info in operator.get_all_algorithms_info(*positional, **keywords):
        operator.execution_policy = info.name
        yield info.name


def each_policy(operator, **arguments):
    """Pins each configuration of each available algorithm in turn."""
    for name in each_algorithm(operator, **arguments):
        for config in operator.plan(**arguments).all_configs:
            operator.execution_policy = ok.ExecutionPolicy(name, config=config)
            yield operator.execution_policy


def layer_param(width=64, heads=2, **changes):
    sizes = dict.fromkeys(("embedding_size", "k_size", "v_size", *(f"{part}proj_size" for part in "qkvo")), width)
    biases = {f"{part}bias": True for part in "qkvo"}
    fields = {"num_heads": heads, "sm_scaler": (width // heads) ** -0.5, **sizes, **biases}
    return ok.MultiHeadAttnForward.Param(**fields | changes)


def layer_inputs(param, batch=2, queries=5, keys=7, dtype=ok.float32):
    weights = normal(param.weight_count(), dtype=ok.float32) * param.embedding_size**-0.5
    return {
        "queries": normal(batch, queries, param.embedding_size, dtype=dtype, seed=1),
        "keys": normal(batch, keys, param.k_size, dtype=dtype, seed=2),
        "values": normal(batch, keys, param.v_size, dtype=dtype, seed=3),
        "qkvo_weight_bias": weights.astype(dtype.storage),
    }


def backward_arguments(backward, inputs, results, diff):
    """What a backward operator takes of a forward call."""
    known = {**inputs, **results._asdict(), "diff": diff}
    return {name: known[name] for name in (*backward.inputs, *backward.keyword_inputs) if known.get(name) is not None}


def tensors_of(case):
    return {name: value for name, value in case.arguments().items() if isinstance(value, ok.Tensor)}


def is_interrupted(call, lines):
    """Raises KeyboardInterrupt in the call once so many of oprkit's lines have run. False if it has fewer."""
    left, usual = [lines], sys.gettrace()

    def count(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("oprkit"):
            return None
        # CPython delivers no signal between a `with` block's end and its `__exit__`, though it reports a line there.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        left[0] -= event == "line" and not is_with
        if left[0] < 0:
            raise KeyboardInterrupt
        return count

    sys.settrace(count)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
    return False
