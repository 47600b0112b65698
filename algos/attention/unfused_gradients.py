"""Attention's backward pass as five matrix products and a softmax, in chunks, for the `proxy` algorithms."""

from ...handle.dtype import float32
from ...handle.layout import TensorLayout
from ...handle.tensor import Tensor
from ...opr.attention.sequence_copy import PageScatter
from ...opr.attention.sequences import Storage
from ...opr.attention.softmax import AttnSoftmaxBackward
from ...opr.attention.tables import DTABLES
from ...opr.basic.elementwise import Add, Fill
from ...opr.basic.matrix_mul import MatrixMul, transposed
from ...opr.basic.reduce import ReduceSum
from ...opr.core.algorithm import Tensors
from .unfused import SWAP_TOKENS_AND_HEADS, ChunkedAttention, Pieces, with_channel


class UnfusedGradients(ChunkedAttention):
    """Records FusedAttnBackward. It computes the softmax again, and reads neither `out` nor `lse`."""

    def _own_pieces(self) -> Pieces:
        shape, dtype = self._shape, self._tensors["q"].dtype
        *_, queries, keys = shape.scores
        pieces: Pieces = {
            "diff": ((queries, shape.value_size), dtype),
            "dq": ((queries, shape.head_size), dtype),
            "dweights": ((self._rows, keys), float32),
            "weights": ((self._rows, keys), dtype),
            "dscores": ((self._rows, keys), dtype),
        }
        for name, size in (("dk", shape.head_size), ("dv", shape.value_size)):
            if name in self._tensors:
                pieces |= dict.fromkeys((name, f"{name} share"), ((keys, size), float32))
        if "dlse" in self._tensors:
            pieces["dlse"] = ((queries,), float32)
        if "dbias" in self._tensors:
            pieces["dbias"] = ((self._rows, keys), float32)
        if "dsinks" in self._tensors:
            pieces["dsinks"] = ((self._rows,), float32)
        return pieces

    def _needs_whole_batch(self) -> bool:
        """Else the float32 sums of a bias that the batch shares would be quadratic in length."""
        return "dbias" in self._tensors and (1, 1, 1, 1, *self._tensors["dbias"].shape)[-4] == 1

    def record(self) -> None:
        shape, tensors, recipe = self._shape, self._tensors, self._recipe
        # Gradients to which several chunks add are summed in float32, and rounded once.
        self._sums = {name: recipe.scratch(tensors[name].shape, float32) for name in self._shared_by_chunks()}
        self._shares = {name: recipe.scratch(total.shape, float32) for name, total in self._sums.items()}
        self._unpaged = {
            name: recipe.scratch((shape.batch, shape.scores[3], *tensors[name].shape[2:]), float32)
            for name in ("dk", "dv")
            if name in tensors and shape.keys.storage is Storage.PAGED
        }
        # No chunk writes packed tokens outside the sequences, or what a bias covers beyond them.
        packed = [name for name in ("dq", "dk", "dv") if name in tensors and tensors[name].ndim == 3]
        for name in (*packed, "dbias", "dsinks", *DTABLES):
            if name in tensors:
                recipe.call("clear", Fill, dst=self._sums.get(name, tensors[name]))
        for items, scratch in self._gather_sequences():
            self._record_sequences(items, scratch)
        for name, total in self._sums.items():
            recipe.call("reduce", ReduceSum, src=total, dst=tensors[name])
        for name, dense in self._unpaged.items():
            pages = self._pages(slice(None))
            recipe.call("pages", PageScatter, src=dense, seqlens=tensors["seqlens_k"], **pages, dst=tensors[name])

    def _shared_by_chunks(self) -> list[str]:
        is_bias_shared = "dbias" in self._tensors and (1, 1, *self._tensors["dbias"].shape)[-2] == 1
        return ["dbias"] * is_bias_shared + [name for name in ("dsinks", *DTABLES) if name in self._tensors]

    def _record_sequences(self, items: slice, scratch: Tensors) -> None:
        queries, tensors = self._shape.queries, self._tensors
        self._gather(tensors["diff"], queries, items, scratch["diff"])
        if "dlse" in tensors:
            self._gather(with_channel(transposed(tensors["dlse"])), queries, items, with_channel(scratch["dlse"]))
        by_key = [name for name in ("dk", "dv") if name in tensors]
        for name in by_key:
            self._recipe.call("clear", Fill, dst=scratch[name])
        for rows in self._row_chunks():
            self._record_chunk(items, rows, scratch)
        if "dq" in tensors:
            self._scatter(scratch["dq"], queries, items, tensors["dq"])
        for name in by_key:
            self._write_key_gradient(name, items, scratch)

    def _record_chunk(self, items: slice, rows: slice, scratch: Tensors) -> None:
        recipe, tensors, diff = self._recipe, self._tensors, scratch["diff"][:, :, rows]
        names = ("dweights", "weights", "dscores", "dbias", "dsinks")
        own = {name: scratch[name][:, :, : rows.stop - rows.start] for name in names if name in scratch}
        dweights, dlse = own.pop("dweights"), scratch["dlse"][:, :, rows] if "dlse" in scratch else None
        recipe.call("dweights", MatrixMul, a=diff, b=transposed(scratch["v"]), c=dweights)
        dtables = {name: share for name, share in self._shares.items() if name in DTABLES}
        self._record_softmax(AttnSoftmaxBackward, items, rows, scratch, diff=dweights, dlse=dlse, **own, **dtables)
        for name, table_share in dtables.items():
            recipe.call("add", Add, a=self._sums[name], b=table_share, dst=self._sums[name])
        if "dq" in tensors:
            recipe.call("dq", MatrixMul, a=own["dscores"], b=scratch["k"], c=scratch["dq"][:, :, rows])
        for name, left, right in (("dk", own["dscores"], scratch["q"][:, :, rows]), ("dv", own["weights"], diff)):
            if name in tensors:
                recipe.call(name, MatrixMul, a=transposed(left), b=right, c=scratch[f"{name} share"])
                recipe.call("add", Add, a=scratch[name], b=scratch[f"{name} share"], dst=scratch[name])
        if "dbias" in self._sums:
            total, share = (self._covering(each["dbias"], items, rows) for each in (self._sums, self._shares))
            self._add_reduced(own["dbias"], share, total)
        elif "dbias" in tensors:
            recipe.call("reduce", ReduceSum, src=own["dbias"], dst=self._covering(tensors["dbias"], items, rows))
        if "dsinks" in tensors:
            self._add_reduced(transposed(own["dsinks"]), self._shares["dsinks"], self._sums["dsinks"])

    def _add_reduced(self, source: Tensor, share: Tensor | None, total: Tensor | None) -> None:
        self._recipe.call("reduce", ReduceSum, src=source, dst=share)
        self._recipe.call("add", Add, a=total, b=share, dst=total)

    def _write_key_gradient(self, name: str, items: slice, scratch: Tensors) -> None:
        """Sums over the heads that share a KV head."""
        shape, target = self._shape, self._unpaged.get(name, self._tensors[name])
        count, _, keys, size = scratch[name].shape
        if shape.keys.storage is Storage.PACKED:
            # The last share is no longer needed, and its memory is large enough.
            summed = scratch[f"{name} share"].view(TensorLayout((count, shape.kv_heads, keys, size), target.dtype))
        else:
            summed = target[items].permute(*SWAP_TOKENS_AND_HEADS)
        grouped = scratch[name].reshape(count, shape.kv_heads, shape.group_size, keys, size)
        self._recipe.call("reduce", ReduceSum, src=grouped, dst=summed.reshape(count, shape.kv_heads, 1, keys, size))
        if shape.keys.storage is Storage.PACKED:
            self._scatter(summed, shape.keys, items, target)
