"""MultiHeadAttnForward in PyTorch operations, in float64. Of oprkit it takes only the dropout masks."""

import torch
from torch_attention import dropout_factors


def _projector(param, packed):
    """`packed` holds the matrices of q, k, v and o, and then their biases."""
    sizes = {part: size for part in "qkvo" if (size := getattr(param, f"{part}proj_size"))}
    widths = {"q": param.embedding_size, "k": param.k_size, "v": param.v_size}
    widths["o"] = sizes.get("v", param.num_heads * param.v_size)
    biased = [part for part in sizes if getattr(param, f"{part}bias")]
    counts = [widths[part] * size for part, size in sizes.items()] + [sizes[part] for part in biased]
    pieces = packed.split(counts) if counts else []
    matrices, biases = dict(zip(sizes, pieces, strict=False)), dict(zip(biased, pieces[len(sizes) :], strict=True))
    return lambda part, x: x @ matrices[part].view(-1, sizes[part]) + biases.get(part, 0) if part in sizes else x


def layer(param, inputs):
    queries, heads, project = inputs["queries"], param.num_heads, _projector(param, inputs.get("qkvo_weight_bias"))
    (batch, length, _), keys = queries.shape, inputs.get("keys", queries).shape[1]

    def by_head(part, x):
        x = project(part, x)
        if f"bias_{part}" in inputs:
            x = torch.cat([x, inputs[f"bias_{part}"].expand(batch, 1, -1)], 1)
        if param.add_zero_attn and part != "q":
            x = torch.nn.functional.pad(x, (0, 0, 0, 1))
        return x.unflatten(2, (heads, -1)).transpose(1, 2) if getattr(param, f"{part}proj_size") else x[:, None]

    q, k, v = (
        by_head("q", queries),
        by_head("k", inputs.get("keys", queries)),
        by_head("v", inputs.get("values", queries)),
    )
    scores = (q @ k.mT * param.sm_scaler).expand(batch, heads, -1, -1)
    i, j = torch.arange(length)[:, None], torch.arange(scores.shape[-1])
    keep, is_real = j >= 0, torch.ones(batch, length, 1, dtype=torch.bool)
    if param.attn_mask_type.name == "DEFAULT_MASK":
        keep = j <= i
    elif param.attn_mask_type.name == "USER_DEFINED_MASK":
        mask = inputs["attn_mask"]
        scores = scores + (mask if mask.ndim == 2 else mask.view_as(scores))
    elif param.attn_mask_type.name == "CUDNN_STYLE_MASK":
        low, high, query_counts, key_counts = inputs["attn_mask"].split([length, length, batch, batch])
        keep = (j >= low[:, None]) & (j < high[:, None]) & (j < key_counts.view(-1, 1, 1, 1))
        is_real = i < query_counts.view(-1, 1, 1)
    scores = scores.masked_fill(~(keep | (j >= keys)), -torch.inf)
    has_keys = (scores > -torch.inf).any(-1, keepdim=True)
    weights = scores.where(has_keys, 0).softmax(-1).where(has_keys, 0)
    weights = weights * dropout_factors(param.attn_prob, param.seed, None, weights.shape)
    out = project("o", (weights @ v).transpose(1, 2).flatten(2))
    out = out * dropout_factors(param.out_prob, param.seed, None, out.shape, batch * heads)
    return (out + queries if param.reslink else out).where(is_real, 0)
