import math
from typing import cast

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.cuda.tensor_map import encode_tiled
from ....handle.dtype import HALF_FLOATS
from ....handle.layout import ceil_div
from ....handle.workspace import WorkspaceBundle
from ....opr.basic.matrix_mul import MatrixMul
from ....opr.core.algorithm import Args, Availability, Binder, Tensors, Unavailable, register_algorithm
from ....opr.core.param import Param
from ...toolkit.devices import is_hopper
from ...toolkit.kernel_algorithm import KernelAlgorithm
from .batches import Matrices, as_matrices

_ROWS = _DEPTH = 64
_WIDTHS = (64, 128)
_STAGES, _THREADS = 8, 160
# Past these sums and a wave of tiles, cuBLASLt's larger tiles and split sums win.
_LONGEST_SUM, _LONGEST_SUM_IN_A_FULL_WAVE = 2048, 1024


def _grid(matrices: Matrices, columns: int) -> tuple[int, int, int]:
    return ceil_div(matrices.c.inner, columns), ceil_div(matrices.c.outer, _ROWS), matrices.batch


def _tiles(matrices: Matrices, columns: int) -> int:
    across, down, batch = _grid(matrices, columns)
    return across * down * batch


@register_algorithm(MatrixMul, device="cuda", priority=60)
class WgmmaMatrixMul(KernelAlgorithm[Param]):
    """Small 16-bit products on Hopper, whose time is mostly latency. Its configuration is a tile's columns."""

    name = "wgmma"
    # A larger batch goes to another algorithm.
    attribute = Attribute.REPRODUCIBLE | Attribute.USABLE_DEPEND_ON_SHAPE | Attribute.ACCURACY_DEPEND_ON_BATCH

    def is_supported(self, handle: Handle) -> Availability:
        return is_hopper(handle)

    def is_available(self, args: Args[Param]) -> Availability:
        layouts, terms = args.layouts, args.layouts["a"].shape[-1]
        if layouts["c"].dtype not in HALF_FLOATS:
            return Unavailable(f"c is {layouts['c'].dtype}; it takes float16 and bfloat16")
        if not 0 < terms <= _LONGEST_SUM:
            return Unavailable(f"K is {terms}; it takes 1 to {_LONGEST_SUM}")
        matrices = as_matrices(layouts)
        if isinstance(matrices, Unavailable):
            return matrices
        for name in "abc":
            matrix = getattr(matrices, name)
            if layouts[name].alignment < 16 or math.gcd(matrix.inner, matrix.leading, matrix.batch_stride) % 8:
                return Unavailable(f"{name} is {layouts[name]}; its dense runs must be aligned words of 16 bytes")
        most = args.cuda.gpu.sm_count // (1 if terms <= _LONGEST_SUM_IN_A_FULL_WAVE else 4)
        if _tiles(matrices, _WIDTHS[-1]) > most:
            return Unavailable(f"c is {layouts['c']}; at K = {terms} it takes {most} tiles of 64 x 128")
        return True

    def configs(self, args: Args[Param]) -> tuple[int, ...]:
        matrices = cast(Matrices, as_matrices(args.layouts))
        return _WIDTHS if _tiles(matrices, _WIDTHS[0]) <= args.cuda.gpu.sm_count else _WIDTHS[::-1]

    def prepare(self, args: Args[Param], config: int) -> Binder:
        matrices = cast(Matrices, as_matrices(args.layouts))
        shared_bytes = 2 * (_STAGES * (_ROWS + config) * _DEPTH + _ROWS * config) + 1024
        kernel = self.load(
            args,
            "matrix_mul_wgmma",
            Elem=args.layouts["c"].dtype,
            COLUMNS=config,
            STAGES=_STAGES,
            SHARED_BYTES=shared_bytes,
            A_BY_ROWS=not matrices.a.transposed,
            B_BY_ROWS=not matrices.b.transposed,
        )

        def bind(tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
            def operand(name: str) -> dict[str, object]:
                matrix = getattr(matrices, name)
                sizes = (matrix.inner, matrix.outer, matrices.batch if matrix.batch_stride else 1, 1)
                strides = (2 * matrix.leading, 2 * matrix.batch_stride, 0)
                box = (64, config if name == "b" and matrix.transposed else 64, 1, 1)
                return {
                    "map": encode_tiled(tensors[name].ptr, 2, sizes, strides, box),
                    "is_batched": bool(matrix.batch_stride),
                }

            return kernel.bind(
                _grid(matrices, config),
                _THREADS,
                shared_bytes=shared_bytes,
                starts_early=True,
                a=operand("a"),
                b=operand("b"),
                c=operand("c"),
                bias=tensors.get("bias"),
                bias_batch_stride=matrices.bias_batch_stride,
                n=matrices.c.inner,
                k=args.layouts["a"].shape[-1],
            )

        return bind
