"""Serving steps over shuffled pages."""

import numpy as np
from helpers import ints, normal

import oprkit as ok


def step_inputs(requests, heads=8, kv_heads=2, size=128, page=16, dtype=ok.bfloat16, shared=0, spare_tokens=0):
    """`requests` has each sequence's new tokens and its tokens in all. Slots past a length hold NaN."""
    new, lengths = np.array(requests).T
    used, common = -(-lengths // page), shared // page
    own = np.maximum(used - common, 0)
    order = iter(np.random.default_rng(0).permutation(own.sum() + common + 1))
    leading, table = (
        [next(order) for _ in range(common)],
        np.full((len(new), max(used.max(), common) + 1), -1, np.int32),
    )
    arrays = {name: normal(own.sum() + common + 1, page, kv_heads, size, dtype=dtype, seed=ord(name)) for name in "kv"}
    for row, count, length in zip(table, own, lengths, strict=True):
        row[: common + count] = leading + [next(order) for _ in range(count)]
        if count and length % page:
            arrays["k"][row[length // page], length % page :] = arrays["v"][row[length // page], length % page :] = (
                np.nan
            )
    q = normal(new.sum() + spare_tokens, heads, size, dtype=dtype)
    return arrays | {"q": q, "cu_seqlens_q": ints(0, *new.cumsum()), "seqlens_k": ints(*lengths), "page_table": table}


def quantised(arrays, dtype, scales=None):
    """With k and v as `dtype`, and if `scales` is "tensor", "head" or "token", with random ones of that form."""
    arrays, draw = dict(arrays), np.random.default_rng(1)
    for name in "kv":
        shape = {"tensor": (), "head": arrays[name].shape[2:3], "token": arrays[name].shape[:3]}.get(scales)
        stored = arrays[name].astype(np.float32) / dtype.scale
        stored = np.nan_to_num(stored).clip(-127, 127).round() if dtype.name == "qint8" else stored
        if scales:
            arrays[f"{name}_scale"] = np.asarray(draw.uniform(0.5, 1.5, shape), np.float32)
        arrays[name] = ok.create_handle("cpu").tensor(stored.astype(dtype.storage), dtype)
    return arrays


def placed(handle, arrays):
    return {
        name: handle.tensor(x.numpy(), x.dtype) if isinstance(x, ok.Tensor) else handle.tensor(x)
        for name, x in arrays.items()
    }


def bits(tensor):
    values = np.ascontiguousarray(tensor.numpy())
    return values.view(f"u{values.itemsize}")
