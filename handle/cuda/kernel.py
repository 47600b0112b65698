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
    """Made by `handle.load_kernel`. It takes one struct by value, whose fields `bind` fills by name."""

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
        """Pack the fields now, and return the launch. An empty grid launches nothing.

        A pointer takes a Tensor or an address, a TensorRef a Tensor, and another struct a dict. With
        `stream_state=handle.stream_state`, the field `state` gets the handle's fault record and each launch's work
        counters; `state=handle.fault_state` gives it the record alone, which is quicker to launch. A kernel
        that `starts_early` must call `wait_for_previous_kernel` of early_start.cuh.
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
