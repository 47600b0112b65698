"""DecodeAttn in PyTorch operations, a token at a time. It shares no code with oprkit."""

from types import SimpleNamespace

import torch
from torch_attention import attend, draft_keep, real_tokens, to_torch


def _prepare(param, inputs, name, sequence, index, position):
    """One new token with its bias and rotation, in float32, written as Transformers writes it."""
    x = inputs[name][sequence, index].float()
    x = x + inputs.get(f"{name}_bias", torch.zeros_like(x)).float().reshape(x.shape)
    if name == "v" or "rotary_cos" not in inputs:
        return x
    position = inputs["positions"][sequence, index] if "positions" in inputs else position
    cos, sin = (inputs[f"rotary_{table}"][max(position, 0)].float() for table in ("cos", "sin"))
    front, rest = x[:, : 2 * len(cos)], x[:, 2 * len(cos) :]
    if param.rotary_interleaved:
        cos, sin = cos.repeat_interleave(2), sin.repeat_interleave(2)
        turned = torch.stack([-front[:, 1::2], front[:, ::2]], -1).flatten(1)
    else:
        cos, sin = cos.repeat(2), sin.repeat(2)
        turned = torch.cat([-front[:, len(cos) // 2 :], front[:, : len(cos) // 2]], 1)
    return torch.cat([front * cos + turned * sin, rest], 1)


def _as_stored(x, dtype, scales=1):
    if dtype.scale is None:
        return x.to(getattr(torch, dtype.name)).double()
    steps = (x / (scales * torch.tensor(dtype.scale, dtype=torch.float32))).double()
    if dtype.name == "qint8":
        return (steps.sign() * (steps.abs() + 0.5).floor()).clamp(-128, 127) * dtype.scale
    return steps.clamp(-448, 448).to(torch.float8_e4m3fn).double() * dtype.scale


def store(inputs, name, place, token, dtype):
    """One token's heads into the cache, and their scales if tokens have their own."""
    scales = inputs.get(f"{name}_scale", torch.ones(()))
    if scales.ndim == 3:
        largest = torch.tensor(127 if dtype.name == "qint8" else 448) * torch.tensor(dtype.scale, dtype=torch.float32)
        scales[place] = (token.abs().amax(-1) / largest).clamp(2.0**-64, 2.0**64).double()
        scales = scales[place]
    inputs[f"{name}_cache"][place] = _as_stored(token, dtype, scales.float()[..., None])
    if "v" not in inputs:  # the cache is latent
        inputs["v_cache"][place] = inputs["k_cache"][place][:, : inputs["v_cache"].shape[-1]]
        if "v_scale" in inputs and inputs["v_scale"].ndim == 3:
            inputs["v_scale"][place] = scales


def _place(inputs, name, row, slot):
    if "page_table" not in inputs:
        return row, slot
    table, size = inputs.get(f"{name}_page_table", inputs["page_table"]), inputs[f"{name}_cache"].shape[1]
    return table[row, slot // size].long(), slot % size


def _positions_by_slot(param, length, capacity):
    """Fills the slots in order, and when they run out goes round those after the sink tokens."""
    held, slot = {}, 0
    for position in range(length):
        held[slot] = position
        slot = slot + 1 if slot + 1 < capacity else param.sink_tokens
    return torch.tensor(list(held.values()), dtype=torch.long)


def _score_inputs(param, inputs, sequence, positions, length, scores):
    """What the queries see of each slot, and what is added to its score."""
    age = torch.arange(length - scores[2], length)[:, None] - positions
    keep = (age >= 0) | (not param.causal)
    if "draft_mask" in inputs:
        keep = draft_keep(inputs["draft_mask"][sequence], scores[2], length)[:, positions]
    if param.window_left >= 0:
        keep &= (age <= param.window_left) | (positions < param.sink_tokens)
    slopes = inputs.get("alibi_slopes", torch.zeros(1)).expand(scores[:2])[sequence]
    bias = inputs.get("bias", torch.zeros(1)).expand(scores)[sequence, ..., : len(positions)]
    bias = bias.double().log() if bias.dtype == torch.bool else bias
    return keep.any(0), (bias - slopes[:, None, None] * age.abs()).masked_fill(~keep, -torch.inf)


def decode(param, tensors, dtype=torch.float64):
    """`out`, `lse` and the caches' real values afterwards, as float64 arrays, attending in `dtype`."""
    inputs = {name: to_torch(tensor) for name, tensor in tensors.items()}
    batch, queries, heads, _ = inputs["q"].shape
    capacity = inputs["k_cache"].shape[1] * (inputs["page_table"].shape[1] if "page_table" in inputs else 1)
    scores, appended = (batch, heads, queries, capacity), queries * ("k" in inputs)
    lengths = {row: count + appended for row, count in enumerate(inputs["cache_seqlens"].tolist()) if count >= 0}
    held = {row: _positions_by_slot(param, length, capacity) for row, length in lengths.items()}
    for row, length in lengths.items():
        for index, position in enumerate(range(length - appended, length)):
            for name in inputs.keys() & {"k", "v"}:
                place = _place(inputs, name, row, held[row].tolist().index(position))
                token = _prepare(param, inputs, name, row, index, position)
                store(inputs, name, place, token, tensors[f"{name}_cache"].dtype)

    out = torch.zeros((batch, queries, heads, inputs["v_cache"].shape[3]), dtype=torch.float64)
    lse = torch.full(scores[:3], -torch.inf, dtype=torch.float64)
    unmasked = {"causal": False, "window_left": -1, "window_right": -1, "scale": param.scale, "softcap": param.softcap}
    enums = {"alignment": SimpleNamespace(name="TOP_LEFT"), "bias_type": SimpleNamespace(name="POST_SCALE_BIAS")}
    plain = SimpleNamespace(**unmasked, **enums, dropout_prob=0, score_mod=None, mask_mod=None)
    if "key_slots" in inputs:
        chosen = {name: inputs[name] for name in inputs.keys() & {"q", "key_slots", "sinks", "k_scale", "v_scale"}}
        chosen |= {
            "k": inputs["k_cache"],
            "v": inputs["v_cache"],
            "seqlens_q": queries * (inputs["cache_seqlens"] >= 0),
        }
        return *attend(plain, chosen, dtype), _caches(inputs)
    for row, length in ((row, length) for row, length in lengths.items() if length and queries):
        seen, bias = _score_inputs(param, inputs, row, held[row], length, scores)
        slots = seen.nonzero()[:, 0]
        rows = torch.full_like(slots, row)
        if "cache_indirection" in inputs:
            first_beam = row - row % inputs["cache_indirection"].shape[1]
            ancestors = first_beam + inputs["cache_indirection"].flatten(0, 1)[row, slots]
            rows = rows.where(held[row][slots] >= length - appended, ancestors)
        q = torch.stack([_prepare(param, inputs, "q", row, i, length - queries + i) for i in range(queries)])
        dense = {
            name: real_tokens(inputs, f"{name}_cache", name, _place(inputs, name, rows, slots))[None] for name in "kv"
        }
        dense |= {"q": _as_stored(q, tensors["q"].dtype)[None], "bias": bias[..., slots]}
        dense |= {"sinks": inputs["sinks"]} if "sinks" in inputs else {}
        out[row], lse[row] = (torch.tensor(x[0]) for x in attend(plain, dense, dtype))
    return out.numpy(), lse.numpy(), _caches(inputs)


def _caches(inputs):
    return {name: inputs[name].numpy() for name in ("k_cache", "v_cache", "k_scale", "v_scale") if name in inputs}


def append_to_slots(param, tensors):
    """KVCacheAppend's `out` or None, and the caches afterwards."""
    inputs = {name: to_torch(tensor) for name, tensor in tensors.items()}
    slots = inputs["slots"].flatten().tolist()
    for name in inputs.keys() & {"q", "k", "v", "positions"}:
        inputs[name] = inputs[name].flatten(0, tensors["k"].ndim - 3)[None]
    for index, slot in enumerate(slots):
        for name in inputs.keys() & {"k", "v"} if slot >= 0 else ():
            token, cache = _prepare(param, inputs, name, 0, index, None), tensors[f"{name}_cache"]
            store(inputs, name, divmod(slot, cache.shape[1]), token, cache.dtype)
    if "q" not in inputs:
        return None, _caches(inputs)
    q = torch.stack([_prepare(param, inputs, "q", 0, index, None) for index in range(len(slots))])
    return _as_stored(q, tensors["q"].dtype).reshape(tensors["q"].shape).numpy(), _caches(inputs)
