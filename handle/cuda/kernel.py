"""A compiled kernel, and its launches."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

from ..base import Launch
from ..errors import ArgumentError
from ..launches import Launches
from . import nvrtc
from .driver import api, checked, context_of
from .launch import KernelLaunch
from .params import read_params
from .stream_state import StreamState


class Kernel:
    """A compiled CUDA kernel, from `CudaHandle.load_kernel` or `KernelAlgorithm.load`.

    It takes one struct by value. The struct's declaration is parsed from the source, so `bind` fills it by name.

    Attributes:
        entry: The kernel's name.
        log: The compiler's report, with register counts and spills.
    """

    _static_shared_bytes = 0
    """Known once it is loaded."""

    def __init__(self, path: Path, entry: str, arch: str, declarations: str, ordinal: int) -> None:
        source = f"{declarations}\n{nvrtc.read_source(path)}"
        self.entry = entry
        self._ordinal, self._can_start_early = ordinal, nvrtc.sm_of(arch) >= 90
        self._params = read_params(source, entry)
        size_check = f'static_assert(sizeof({self._params.name}) == {self._params.size}, "the host packs it so");'
        self._cubin, self.log = nvrtc.compile_source(f"{source}\n{size_check}\n", path.name, arch)

    @cached_property
    def _function(self) -> int:
        driver, context = api(), context_of(self._ordinal)
        attribute = driver.CUfunction_attribute
        with context:
            module = checked(driver.cuModuleLoadData(self._cubin))
            function = checked(driver.cuModuleGetFunction(module, self.entry.encode()))
            static = checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            self._static_shared_bytes = static
            room = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            checked(
                driver.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
            )
        return int(function)

    def bind(
        self,
        grid: int | Sequence[int],
        block: int,
        /,
        *,
        shared_bytes: int = 0,
        stream_state: Callable[[int], StreamState] | None = None,
        starts_early: bool = False,
        **fields: object,
    ) -> Launch:
        """Pack the kernel's arguments, and return the `Launch` that enqueues it.

        The launch holds addresses only, and does not keep tensors alive.

        Args:
            grid: The number of blocks, or up to three numbers for x, y and z. An empty grid launches nothing.
            block: The number of threads in a block.
            shared_bytes: The dynamic shared memory of a block.
            stream_state: With `handle.stream_state`, each launch fills the field `state` with the handle's fault record
                and its own work counters. To report faults alone, pass `state=handle.fault_state` instead.
            starts_early: Allow programmatic dependent launch, on sm_90 and newer. Every thread must then call
                `ok::wait_for_previous_kernel()`, from `<oprkit/early_start.cuh>`, before it uses global memory.
            **fields: A value for every field of the struct. A pointer takes a Tensor or an address, an array a
                sequence, `ok::TensorRef` a Tensor, `ok::TensorMap` a `TensorMap`, and another struct a dict. None
                leaves a field zero.

        Raises:
            ArgumentTypeError: A field is missing or unknown.
            ArgumentError: A value does not fit its field's type, or `grid`, `block` or `shared_bytes` does not fit an
                int.
        """
        blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 in blocks:
            return Launches()
        geometry = (*blocks, block, 1, 1, shared_bytes)
        if not all(0 <= each < 2**31 for each in geometry):
            raise ArgumentError(
                f"grid, block and shared_bytes are {grid}, {block} and {shared_bytes}; each must fit an int"
            )
        return KernelLaunch(
            self._function, geometry, self._params, fields, stream_state, starts_early and self._can_start_early
        )


load_kernel = cache(Kernel)
