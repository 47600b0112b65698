"""Attention's rules in NumPy, for the `naive` algorithms."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...handle.tensor import Array, Tensor
from ...opr.attention.cache_scales import SCALE_OF
from ...opr.attention.cache_window import SeenTokens
from ...opr.attention.forward import FusedAttnParam
from ...opr.attention.key_slots import locate_key_slots
from ...opr.attention.scores import BiasType
from ...opr.attention.sequences import Sequences, Storage, locate_tokens
from ...opr.attention.softmax import AttnSoftmaxParam
from ...opr.core.algorithm import Args, P, Tensors
from ..toolkit.dropout import dropout_factors
from ..toolkit.naive import NaiveAlgorithm, sum_to
from .reference_functions import FunctionAt

_SCORES_A_CHUNK = 1 << 22
RECOMPUTED, AS_GIVEN = "recomputed", "as given"

TokenIndex = tuple[Any, ...]


class NaiveAttentionBackward(NaiveAlgorithm[P]):
    """Attention's gradients have two right answers. They need attention's output: RECOMPUTED finds it again in
    float64, and AS_GIVEN takes the rounded one from the forward pass, as fused kernels do."""

    def configs(self, args: Args[P]) -> tuple[str, ...]:
        return RECOMPUTED, AS_GIVEN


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


def find_tokens(tensors: Tensors, name: str, sequences: Sequences, index: int, rows: range) -> TokenIndex:
    """Where one sequence lies in the tensor `name`. Unless that is paged, indexing with this gives a view."""
    if sequences.storage is Storage.PAGED:
        return locate_tokens(tensors, name, index, rows)
    span = slice(rows.start, rows.stop)
    return (span,) if sequences.storage is Storage.PACKED else (index, span)


def read_tokens(tensor: Tensor, at: TokenIndex) -> Array:
    """One sequence as float64 [tokens, heads, head_size]. Nothing else of the tensor is read."""
    return np.asarray(tensor.numpy()[at].astype(np.float64) * tensor.dtype.unit)


def read_scaled(tensors: Tensors, name: str, at: TokenIndex) -> Array:
    """The same, times the array of scales that the argument `name` may have."""
    tokens, scales = read_tokens(tensors[name], at), tensors.get(SCALE_OF[name])
    if scales is None:
        return tokens
    return np.asarray(tokens * np.broadcast_to(scales.numpy(), tensors[name].shape[:3])[at][..., None])


def attend_to_slots(
    tensors: Tensors, pools: tuple[str, str], token: TokenIndex, q: Array, scale: float, softcap: float
) -> tuple[Array, Array, Array]:
    """The output, lse and largest logits of one token, whose heads are `q`, over its `key_slots`."""
    places = locate_key_slots(tensors, pools[0], token)
    k, v = (read_scaled(tensors, name, places).swapaxes(0, 1) for name in pools)
    logits = scale * q.reshape(len(k), -1, q.shape[-1]) @ k.mT
    sinks = tensors["sinks"].numpy().reshape(len(k), -1, 1) if "sinks" in tensors else None
    weights, lse = softmax(logits := softcap * np.tanh(logits / softcap) if softcap else logits, sinks)
    return np.concatenate(weights @ v), lse.ravel(), logits.max(-1, initial=-np.inf).ravel()


def covering(bias: Array, sequence: int, rows: slice, columns: slice | Array) -> Array:
    """The part of a bias, or of its gradient, that broadcasts to [heads, rows, columns] of one sequence."""
    bias = np.array(bias, ndmin=4, copy=None)
    of_rows = bias[sequence if len(bias) > 1 else 0, :, rows if bias.shape[2] > 1 else slice(1)]
    return np.asarray(of_rows[..., columns] if bias.shape[3] > 1 or isinstance(columns, slice) else of_rows)


AddTableGradients = Callable[[Array, Mapping[str, Array]], None]
"""Takes the logits' gradients, and float64 sums by the names of an operator's outputs."""


class Logits(NamedTuple):
    values: Array
    """-inf where hidden."""
    product_slopes: Array
    """Of a logit by its product, as the next are by its bias."""
    bias_slopes: Array
    add_table_gradients: AddTableGradients | None


class ScoreGradients(NamedTuple):
    logits: Array
    products: Array
    bias: Array
    """Each score's share."""
    sinks: Array
    """Each row's share."""


@dataclass(frozen=True)
class Weighting:
    """The softmax of some queries of one sequence, [heads, queries, keys], and what its derivative needs."""

    probabilities: Array
    lse: Array
    dropout: Array
    sinks: Array
    logits: Logits

    @property
    def weights(self) -> Array:
        return np.asarray(self.probabilities * self.dropout)

    def gradients(self, dweights: Array, dlse: Array | None, diff_dot_out: Array | None = None) -> ScoreGradients:
        hidden, empty = self.probabilities == 0, self.lse == -np.inf
        dprobabilities = np.where(hidden, 0, dweights * self.dropout)
        delta = (self.probabilities * dprobabilities).sum(-1) if diff_dot_out is None else diff_dot_out
        delta = delta - (0 if dlse is None else dlse)
        dlogits = self.probabilities * (dprobabilities - delta[..., None])
        return ScoreGradients(
            np.where(hidden, 0, dlogits),
            np.where(hidden, 0, dlogits * self.logits.product_slopes),
            np.where(hidden, 0, dlogits * self.logits.bias_slopes),
            np.where(empty, 0, -np.exp(self.sinks - self.lse) * delta),
        )


@dataclass(frozen=True, kw_only=True)
class SequenceRules:
    """How one sequence's products become weights. `tensors` has the inputs that act on scores."""

    param: FusedAttnParam | AttnSoftmaxParam
    tensors: Tensors
    scale: float
    sequence: int
    queries: int
    keys: int
    rng_state: Tensor | None = None
    appended_keys: int = 0
    sequences_before: int = 0
    seen: SeenTokens | None = None
    """Of a cache, the keys that are there. Their positions decide the mask and ALiBi, and their slots the bias."""
    sink_tokens: int = 0
    first_token: int | None = None
    """If `key_windows` is by token, the place there of the sequence's first query."""

    def logits(self, products: Array, chunk: range, first_row: int) -> Logits:
        """From q·k for the queries `chunk`. `first_row` is their place in `bias`, and in `key_windows` by position."""
        param, tensors, columns = self.param, self.tensors, products.shape[2]
        rows = slice(first_row, first_row + len(chunk))
        i, j = np.array(chunk, int)[:, None], self.seen.positions if self.seen else np.arange(columns)
        distance = j - i - param.level_key(self.queries, self.keys)

        visible = np.broadcast_to(j < self.keys, distance.shape)
        if param.window_left >= 0:
            visible = visible & ((distance >= -param.window_left) | (j < self.sink_tokens))
        if "draft_mask" in tensors:
            visible = visible & self._shown_by_draft(i, j)
        elif param.keys_after >= 0:
            visible = visible & (distance <= param.keys_after)
        if "key_windows" in tensors:
            begin, end = self._key_windows(i, rows)
            visible = visible & (begin <= j) & (j < end)
        visible = (visible | (np.arange(columns) >= columns - self.appended_keys)) & (i < self.queries)
        positions = np.array(self.sequences_before + self.sequence), np.arange(len(products))[:, None, None], i, j
        if param.mask_mod:
            visible = visible & FunctionAt(param, param.mask_mod, tensors, positions).shows()

        before, after, is_before = np.zeros(()), np.zeros(()), param.bias_type is BiasType.PRE_SCALE_BIAS
        if "bias" in tensors:
            bias = covering(
                tensors["bias"].numpy(), self.sequence, rows, self.seen.slots if self.seen else slice(columns)
            )
            if bias.dtype == np.bool_:
                visible = visible & bias
            elif is_before:
                before = bias.astype(np.float64)
            else:
                after = bias.astype(np.float64)

        logits, slopes = self.scale * (products + before), np.array(self.scale)
        if param.softcap:
            bent = np.tanh(logits / param.softcap)
            logits, slopes = param.softcap * bent, slopes * (1 - bent**2)
        if "alibi_slopes" in tensors:
            alibi = tensors["alibi_slopes"].numpy()
            logits = logits - (alibi[self.sequence] if alibi.ndim == 2 else alibi)[:, None, None] * np.abs(distance)
        logits, mod_slopes, add_table_gradients = logits + after, np.ones(()), None
        if param.score_mod:
            score_mod = FunctionAt(param, param.score_mod, tensors, positions)
            add_table_gradients = partial(score_mod.add_table_gradients, logits)
            logits, mod_slopes = score_mod.logits_and_slopes(logits)
        slopes = slopes * mod_slopes
        return Logits(
            np.where(visible, logits, -np.inf), slopes, slopes if is_before else mod_slopes, add_table_gradients
        )

    def _key_windows(self, i: Array, rows: slice) -> Array:
        """[2, queries, 1]"""
        windows = self.tensors["key_windows"].numpy()
        if self.first_token is None:
            return (windows[:, self.sequence] if windows.ndim == 3 else windows)[:, rows, None]
        own = windows[:, self.first_token : self.first_token + self.queries]
        return np.pad(own, ((0, 0), (0, 1)))[:, i.clip(max=self.queries)]  # padding gets an empty window

    def _shown_by_draft(self, i: Array, j: Array) -> Array:
        mask, column = self.tensors["draft_mask"].numpy()[self.sequence], j - (self.keys - self.queries)
        if self.queries > len(mask):
            return column <= i
        return np.asarray((column < 0) | mask[i.clip(0, len(mask) - 1), column.clip(0, len(mask) - 1)])

    def weigh(self, products: Array, chunk: range, first_row: int) -> Weighting:
        logits, (heads, _, columns) = self.logits(products, chunk, first_row), products.shape
        sinks = self.tensors["sinks"].numpy()[:, None] if "sinks" in self.tensors else np.array([-np.inf])
        first_plane = (self.sequences_before + self.sequence) * heads
        planes = range(first_plane, first_plane + heads)
        dropout = dropout_factors(self.param.dropout_prob, self.rng_state, planes, chunk, columns)
        return Weighting(*softmax(logits.values, sinks[..., None]), dropout, sinks, logits)


@dataclass(frozen=True)
class SequenceAttention:
    """Attention over one sequence. Arrays are float64 [heads, tokens, channels], with a KV head for each head."""

    rules: SequenceRules
    q: Array
    k: Array
    v: Array

    def chunks(self) -> Iterator[tuple[slice, Weighting]]:
        """Runs of queries whose scores take a bounded amount of memory."""
        heads, queries, _ = self.q.shape
        step = max(_SCORES_A_CHUNK // max(heads * self.k.shape[1], 1), 1)
        for first in range(0, queries, step):
            rows = slice(first, min(first + step, queries))
            yield rows, self.rules.weigh(self.q[:, rows] @ self.k.mT, range(rows.start, rows.stop), first)

    def gradients(
        self,
        diff: Array,
        out: Array | None,
        dlse: Array | None = None,
        dbias: Array | None = None,
        dsinks: Array | None = None,
        dtables: Mapping[str, Array] | None = None,
    ) -> tuple[Array, Array, Array]:
        """Those of q, k and v. `out` may be None. The sequence's share is added to the last three."""
        dq, dk, dv = (np.zeros(x.shape) for x in (self.q, self.k, self.v))
        for rows, weighting in self.chunks():
            found = weighting.gradients(
                diff[:, rows] @ self.v.mT,
                None if dlse is None else dlse[:, rows],
                None if out is None else np.vecdot(diff[:, rows], out[:, rows]),
            )
            dq[:, rows] = found.products @ self.k
            dk += found.products.mT @ self.q[:, rows]
            dv += weighting.weights.mT @ diff[:, rows]
            if dbias is not None:
                share = covering(dbias, self.rules.sequence, rows, slice(self.k.shape[1]))
                share += sum_to(found.bias, share.shape)
            if dsinks is not None:
                dsinks += found.sinks.sum(-1)
            if dtables and weighting.logits.add_table_gradients:
                weighting.logits.add_table_gradients(found.logits, dtables)
        return dq, dk, dv
