"""FusedAttnForward in PyTorch operations, unfused. Of oprkit it takes only the dropout mask."""

import numpy as np
import torch
from helpers import reference
from torch_functions import IN_TORCH

import oprkit as ok


def to_torch(tensor):
    values = tensor.numpy()
    if values.dtype in (np.bool_, np.int32, np.int64):
        return torch.tensor(np.array(values))
    return torch.tensor(values.astype(np.float64) * (tensor.dtype.scale or 1))


def dropout_factors(probability, seed, rng_state, shape, first_plane=0):
    """What an operator's first call multiplies by."""
    param = ok.DropoutForward.Param(probability, seed=seed, first_plane=first_plane)
    state = None if rng_state is None else np.asarray(rng_state, np.int64)
    kept = reference("DropoutForward", param, src=np.ones(shape, np.float32), rng_state=state)[0].numpy() != 0
    return torch.tensor(kept / (1 - probability))


def _sequences(inputs, name, side):
    """For each sequence, its index into the tensor."""
    data, counts, sums = inputs[name], inputs.get(f"seqlens_{side}"), inputs.get(f"cu_seqlens_{side}")
    if side == "k" and "page_table" in inputs:
        positions = [torch.arange(count) for count in counts]
        size = data.shape[1]
        return [(row[at // size], at % size) for row, at in zip(inputs["page_table"], positions, strict=True)]
    if data.ndim == 3:
        return [(slice(start, end),) for start, end in zip(sums[:-1].tolist(), sums[1:].tolist(), strict=True)]
    if counts is None:
        counts = torch.full(data.shape[:1], data.shape[1]) if sums is None else sums.diff()
    return [(index, slice(count)) for index, count in enumerate(counts.tolist())]


def _places(inputs):
    """Of each sequence's queries and keys. With `key_slots`, each query is a sequence."""
    if "key_slots" not in inputs:
        return zip(_sequences(inputs, "q", "q"), _sequences(inputs, "k", "k"), strict=True)
    places, count = [], inputs["q"].shape[-3]
    for *batch, rows in _sequences(inputs, "q", "q"):
        for row in range(count)[rows]:
            slots = inputs["key_slots"][(*batch, row)]
            places.append(
                ((*batch, slice(row, row + 1)), torch.unravel_index(slots[slots >= 0], inputs["k"].shape[:-2]))
            )
    return places


def real_tokens(inputs, name, side, at):
    tokens, scales = inputs[name], inputs.get(f"{side}_scale")
    return tokens[at] if scales is None else (tokens * scales[..., None])[at]


def draft_keep(mask, rows, columns):
    """[rows, columns]: the mask's corner after a block of ones, or causal if there are too many rows for it."""
    ones = torch.ones(rows, columns, dtype=torch.bool)
    return ones.tril(columns - rows) if rows > len(mask) else torch.cat([ones, mask[:rows, :rows]], 1)[:, rows:]


def _windows(param, inputs, index, at_q):
    """Of one sequence, by position."""
    windows, tokens = inputs["key_windows"], len(inputs["q"])
    if windows.ndim == 3:
        return windows[:, index]
    is_packed_batch = inputs["q"].ndim == 3 and len(inputs["cu_seqlens_q"]) > 2
    is_by_token = is_packed_batch and windows.shape[1] == tokens and (param.max_seqlen_q or 0) < tokens
    return windows[:, at_q[0]] if is_by_token else windows


def _apply(function, param, inputs, *arguments):
    tables = {name: inputs[f"table{param.table_names.index(name)}"] for name in function.tables}
    return IN_TORCH[function](*arguments, **tables)


def attention(param, inputs, dtype=torch.float64):
    """`out` and `lse` as float64 arrays, with every intermediate held in `dtype`, and the inputs it updated: none."""
    return *attend(param, {name: to_torch(tensor) for name, tensor in inputs.items()}, dtype), {}


def attention_gradients(param, inputs, dtype=torch.float64):
    """By autograd, as float64 arrays."""
    tensors = {name: to_torch(tensor) for name, tensor in inputs.items() if name != "reservespace"}
    names = ["q", "k", "v", *["bias"] * param.need_dbias, *["sinks"] * ("sinks" in tensors)]
    names += [f"table{index}" for index in range(len(param.score_mod.tables) if param.score_mod else 0)]
    names = [name for name in names if tensors[name].is_floating_point()]
    leaves = [tensors[name].requires_grad_() for name in names]
    out, lse = _attend(param, tensors, dtype)
    loss = (out * tensors["diff"]).sum() + (lse.where(lse > -torch.inf, 0) * tensors.get("dlse", 0)).sum()
    gradients = torch.autograd.grad(loss + leaves[0][:0].sum(), leaves, materialize_grads=True)
    return {f"d{name}": gradient.to(dtype).double().numpy() for name, gradient in zip(names, gradients, strict=True)}


def attend(param, inputs, dtype):
    return tuple(result.numpy() for result in _attend(param, inputs, dtype))


def _attend(param, inputs, dtype):
    heads, size = inputs["q"].shape[-2:]
    scale = size**-0.5 if param.scale is None else param.scale
    out = torch.zeros((*inputs["q"].shape[:-1], inputs["v"].shape[-1]), dtype=torch.float64)
    lse = torch.full(inputs["q"].shape[:-1], -torch.inf, dtype=torch.float64)
    for index, (at_q, at_k) in enumerate(_places(inputs)):
        q = inputs["q"][at_q].transpose(0, 1).to(dtype)
        k, v = (real_tokens(inputs, name, name, at_k).transpose(0, 1).to(dtype) for name in "kv")
        k, v = (x.repeat_interleave(heads // len(x), 0) if len(x) > 1 else x[0] for x in (k, v))
        rows, columns = q.shape[1], k.shape[-2]
        shift = columns - rows if param.alignment.name == "BOTTOM_RIGHT" else 0
        keep = torch.ones(rows, columns, dtype=torch.bool)
        if "draft_mask" in inputs:
            keep = draft_keep(inputs["draft_mask"][index], rows, columns)
        elif param.causal or param.window_right >= 0:
            keep = keep.tril(shift + (0 if param.causal else param.window_right))
        if param.window_left >= 0:
            keep = keep.triu(shift - param.window_left)
        i, j = torch.arange(rows)[:, None], torch.arange(columns)
        if "key_windows" in inputs:
            begin, end = _windows(param, inputs, index, at_q)
            keep &= (j >= begin[i]) & (j < end[i])
        place = torch.tensor(index), torch.arange(heads)[:, None, None], i, j
        if param.mask_mod:
            keep = keep & _apply(param.mask_mod, param, inputs, *place)

        bias = inputs.get("bias", torch.zeros((), dtype=torch.float64))
        bias = bias[(None,) * (4 - bias.ndim)]
        bias = bias[index % len(bias), :, :rows, :columns]
        if bias.dtype == torch.bool:
            keep, bias = keep & bias, torch.zeros(())
        before = param.bias_type.name == "PRE_SCALE_BIAS"
        scores = (_product(q, k.mT) + bias.to(dtype) if before else _product(q, k.mT)) * scale
        if param.softcap:
            scores = (scores / param.softcap).tanh() * param.softcap
        if "alibi_slopes" in inputs:
            slopes = inputs["alibi_slopes"].reshape(-1, heads, 1, 1)
            scores = scores - (slopes[index % len(slopes)] * (i + shift - j).abs()).to(dtype)
        scores = scores if before else scores + bias.to(dtype)
        if param.score_mod:
            scores = _apply(param.score_mod, param, inputs, scores, *place).to(dtype)
        scores = scores.masked_fill(~keep, -torch.inf)

        has_keys = (scores > -torch.inf).any(-1)
        sinks = inputs.get("sinks", torch.full((heads,), -torch.inf))[:, None, None].expand(heads, rows, 1)
        scores = torch.cat([scores, sinks.to(dtype)], -1).where(has_keys[..., None], 0)
        weights = scores.softmax(-1)[..., :-1].where(has_keys[..., None], 0)
        if param.dropout_prob:
            state = inputs.get("rng_state")
            factors = dropout_factors(param.dropout_prob, param.seed, state, weights.shape, index * heads)
            weights = (weights * factors).to(dtype)
        out[at_q] = _product(weights, v).transpose(0, 1).double()
        lse[at_q] = scores.logsumexp(-1).where(has_keys, -torch.inf).T.double()
    return out, lse.mT


def _product(a, b):
    """Sums in float32 and rounds once, as torch.matmul does on 16-bit floats, which on a CPU is far slower."""
    return a @ b if a.dtype == torch.float64 else (a.float() @ b.float()).to(a.dtype)
