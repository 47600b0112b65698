"""Attention's rules in NumPy, for the `naive` algorithms."""

import numpy as np

from ...handle.tensor import Array
from ...opr.algorithm import Tensors
from ...opr.scores import Alignment, BiasType, ScoreParam
from ...opr.sequences import Sequences, Storage

_SCORES_A_CHUNK = 1 << 22


def query_chunks(queries: int, scores_a_query: int) -> list[range]:
    """Ranges of queries whose scores take a bounded amount of memory."""
    step = max(_SCORES_A_CHUNK // max(scores_a_query, 1), 1)
    return [range(first, min(first + step, queries)) for first in range(0, queries, step)]


def softmax(logits: Array, sinks: Array | None = None) -> tuple[Array, Array]:
    """Weights and log-sum-exp over the last axis. A row that is all -inf gives zeros and -inf."""
    top = logits.max(-1, keepdims=True, initial=-np.inf)
    empty = top == -np.inf
    top = np.where(empty, 0, top)
    weights = np.exp(logits - top)
    total = weights.sum(-1, keepdims=True)
    lse = top + np.log(total)
    if sinks is not None:
        with_sink = np.logaddexp(lse, sinks)
        total = total * np.exp(with_sink - lse)
        lse = np.where(empty, lse, with_sink)
    return weights / np.where(empty, 1, total), lse[..., 0]


def read_tokens(tensors: Tensors, name: str, sequences: Sequences, index: int, rows: range) -> Array:
    """One sequence as float64 [tokens, heads, head_size]. Nothing else of the tensor is read."""
    data = tensors[name].numpy()
    if sequences.storage is Storage.PAGED:
        slots, within = np.divmod(np.arange(len(rows)), data.shape[1])
        tokens = data[tensors["page_table"].numpy()[index, slots], within]
    else:
        tokens = (data if sequences.storage is Storage.PACKED else data[index])[rows.start : rows.stop]
    return np.asarray(tokens.astype(np.float64) * (tensors[name].dtype.scale or 1))


def attention_weights(
    products: Array,
    param: ScoreParam,
    tensors: Tensors,
    *,
    scale: float,
    sequence: int,
    chunk: range,
    lengths: tuple[int, int],
    first_row: int,
    appended_keys: int = 0,
) -> tuple[Array, Array]:
    """Weights and lse from q·k, [heads, len(chunk), keys], for the queries `chunk` of one sequence.

    `lengths` counts its queries and keys. `first_row` is the chunk's place in `bias` and `key_windows`.
    """
    (queries, keys), columns = lengths, products.shape[-1]
    rows = slice(first_row, first_row + len(chunk))
    i, j = np.array(chunk)[:, None], np.arange(columns)
    distance = j - i - (keys - queries if param.alignment is Alignment.BOTTOM_RIGHT else 0)

    visible = np.broadcast_to(j < keys, distance.shape)
    if param.window_left >= 0:
        visible = visible & (distance >= -param.window_left)
    if param.keys_after >= 0:
        visible = visible & (distance <= param.keys_after)
    if "key_windows" in tensors:
        begin, end = tensors["key_windows"].numpy()[:, rows, None]
        visible = visible & (begin <= j) & (j < end)
    visible = (visible | (j >= columns - appended_keys)) & (i < queries)

    before, after = np.zeros(()), np.zeros(())
    if "bias" in tensors:
        bias = np.array(tensors["bias"].numpy(), ndmin=4, copy=None)
        bias = bias[sequence if len(bias) > 1 else 0, :, rows if bias.shape[2] > 1 else slice(1), :columns]
        if bias.dtype == np.bool_:
            visible = visible & bias
        elif param.bias_type is BiasType.PRE_SCALE_BIAS:
            before = bias.astype(np.float64)
        else:
            after = bias.astype(np.float64)

    logits = scale * (products + before)
    if param.softcap:
        logits = param.softcap * np.tanh(logits / param.softcap)
    if "alibi_slopes" in tensors:
        slopes = tensors["alibi_slopes"].numpy()
        logits = logits - (slopes[sequence] if slopes.ndim == 2 else slopes)[:, None, None] * np.abs(distance)
    sinks = tensors["sinks"].numpy()[:, None, None] if "sinks" in tensors else None
    return softmax(np.where(visible, logits + after, -np.inf), sinks)
