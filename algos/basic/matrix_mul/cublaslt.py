"""MatrixMul by cuBLASLt. It is column-major, so it is asked for cᵀ = bᵀ aᵀ, which is the same memory."""

import weakref
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np

from ....handle.attribute import Attribute
from ....handle.base import Handle, Launch
from ....handle.dtype import bfloat16, float16, float32
from ....handle.layout import alignment_of
from ....handle.tensor import Array
from ....handle.workspace import WorkspaceBundle
from ....opr.basic.matrix_mul import MatrixMul
from ....opr.core.algorithm import Algorithm, Args, Availability, Binder, Tensors, Unavailable, register_algorithm
from ....opr.core.param import Param
from ...toolkit.devices import has_real_gpu
from ...toolkit.vendor import kept_plan, or_unavailable, raising_device_errors, register_library
from .batches import Matrices, as_matrices

_DATA_TYPES = {float32: 0, float16: 2, bfloat16: 14}
_COMPUTE_32F = 68  # full float32; TF32 is another code
_MAX_WORKSPACE_BYTES = 4 << 20
_ONE_AND_ZERO = np.array([1, 0], np.float32)


def _lt() -> Any:
    from nvmath.bindings import cublasLt

    return cublasLt


@cache
def _version() -> str | Unavailable:
    return or_unavailable(
        lambda: str(_lt().get_version()), "cuBLASLt did not load", "install oprkit's cuda12 or cuda13 extra"
    )


register_library("cuBLASLt", _version)


def _set(setter: Any, target: int, attribute: int, value: int, kind: type) -> None:
    holder: Array = np.array(value, kind)
    setter(target, attribute, holder.ctypes.data, holder.nbytes)


class _Product:
    """cuBLASLt's descriptors for one problem, and the algorithm that it suggests."""

    def __init__(self, args: Args[Param], matrices: Matrices) -> None:
        lt = _lt()
        self._library = args.handle.resource("cublaslt", lt.create)
        self._operation = self._own(lt.matmul_desc_create(_COMPUTE_32F, _DATA_TYPES[float32]), lt.matmul_desc_destroy)
        self._set_operation("TRANSA", matrices.b.transposed, np.int32)
        self._set_operation("TRANSB", matrices.a.transposed, np.int32)
        if "bias" in args.layouts:
            self._set_operation("EPILOGUE", lt.Epilogue.BIAS, np.uint32)
            # The heuristic reads only the pointer's alignment.
            bias, apart = args.layouts["bias"], matrices.bias_batch_stride
            self._set_operation("BIAS_POINTER", alignment_of(bias.alignment, apart * bias.dtype.itemsize), np.uint64)
            self._set_operation("BIAS_BATCH_STRIDE", apart, np.int64)

        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)

        def prefer(name: str, value: int, kind: type) -> None:
            _set(lt.matmul_preference_set_attribute, preference, lt.MatmulPreferenceAttribute[name], value, kind)

        prefer("MAX_WORKSPACE_BYTES", args.config, np.uint64)
        prefer("REDUCTION_SCHEME_MASK", lt.ReductionScheme.COMPUTE_TYPE, np.uint32)
        self._layouts = []
        for role, name in zip("ABCD", "bacc", strict=True):
            matrix, dtype = getattr(matrices, name), args.layouts[name].dtype
            created = lt.matrix_layout_create(_DATA_TYPES[dtype], matrix.inner, matrix.outer, matrix.leading)
            self._layouts.append(self._own(created, lt.matrix_layout_destroy))
            attribute = lt.MatrixLayoutAttribute
            _set(lt.matrix_layout_set_attribute, created, attribute.BATCH_COUNT, matrices.batch, np.int32)
            _set(lt.matrix_layout_set_attribute, created, attribute.STRIDED_BATCH_OFFSET, matrix.batch_stride, np.int64)
            steps = (matrix.leading * dtype.itemsize, matrix.batch_stride * dtype.itemsize)
            prefer(f"MIN_ALIGNMENT_{role}_BYTES", alignment_of(args.layouts[name].alignment, *steps), np.uint32)

        self._suggestion, count = lt.MatmulHeuristicResult(), np.zeros((), np.int32)
        lt.matmul_algo_get_heuristic(
            self._library, self._operation, *self._layouts, preference, 1, self._suggestion.ptr, count.ctypes.data
        )
        self.found = bool(count)
        self.workspace_bytes = int(self._suggestion.workspace_size)

    def bind(self, tensors: Tensors, bundle: WorkspaceBundle) -> Launch:
        matmul, one = _lt().matmul, _ONE_AND_ZERO.ctypes.data
        b, a, c, d = ((tensors[name].ptr, layout) for name, layout in zip("bacc", self._layouts, strict=True))
        # The algorithm is the first member of the suggestion.
        rest = (*b, *a, one + 4, *c, *d, self._suggestion.ptr, bundle.get(0), bundle.get_size(0))

        def launch(stream: int) -> None:
            if "bias" in tensors:
                self._set_operation("BIAS_POINTER", tensors["bias"].ptr, np.uint64)
            matmul(self._library, self._operation, one, *rest, stream)

        return raising_device_errors("cuBLASLt", launch)

    def _set_operation(self, name: str, value: int, kind: type) -> None:
        _set(_lt().matmul_desc_set_attribute, self._operation, _lt().MatmulDescAttribute[name], value, kind)

    def _own(self, descriptor: int, destroy: Any) -> int:
        weakref.finalize(self, destroy, descriptor)
        return descriptor


def _build(args: Args[Param]) -> _Product | Unavailable:
    described = as_matrices(args.layouts)
    if isinstance(described, Unavailable):
        return described
    with args.handle.activate():
        product = _Product(args, described)
    return product if product.found else Unavailable("cuBLASLt has no kernel for it")


def _product(args: Args[Param]) -> _Product | Unavailable:
    return kept_plan(args, _build, "cuBLASLt refuses it")


@register_algorithm(MatrixMul, device="cuda", priority=50)
class CublasLtMatrixMul(Algorithm[Param]):
    """Its configuration is the most workspace that cuBLASLt may ask for."""

    name = "cublaslt"
    attribute = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH

    def is_supported(self, handle: Handle) -> Availability:
        found = has_real_gpu(handle) and _version()
        return found if isinstance(found, Unavailable) else True

    def is_available(self, args: Args[Param]) -> Availability:
        if args.layouts["a"].shape[-1] == 0:
            return Unavailable("K is 0")
        product = _product(replace(args, config=_MAX_WORKSPACE_BYTES))
        return product if isinstance(product, Unavailable) else True

    def configs(self, args: Args[Param]) -> list[int]:
        return [_MAX_WORKSPACE_BYTES, 0] if _product(replace(args, config=0)) else [_MAX_WORKSPACE_BYTES]

    def get_workspace_bundle(self, args: Args[Param]) -> WorkspaceBundle:
        return WorkspaceBundle(None, [cast(_Product, _product(args)).workspace_bytes])

    def prepare(self, args: Args[Param], config: int) -> Binder:
        return cast(_Product, _product(args)).bind
