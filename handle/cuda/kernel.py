"""A compiled kernel, and its launches."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..base import Launch
from . import nvrtc
from .driver import api, checked, context_of
from .params import read_params
from .stream_state import StreamState


class Kernel:
    """Made by `handle.load_kernel`. It takes one struct by value, whose fields `bind` fills by name."""

    def __init__(self, path: Path, entry: str, arch: str, declarations: str, ordinal: int) -> None:
        source = nvrtc.read_source(path)
        self.entry = entry
        self._ordinal = ordinal
        self._params = read_params(source, entry)
        size_check = f'static_assert(sizeof({self._params.name}) == {self._params.size}, "the host packs it so");'
        self._cubin, self.log = nvrtc.compile_source(f"{declarations}\n{source}\n{size_check}\n", path.name, arch)

    @cached_property
    def _function(self) -> Any:
        driver, context = api(), context_of(self._ordinal)
        attribute = driver.CUfunction_attribute
        with context:
            module = checked(driver.cuModuleLoadData(self._cubin))
            function = checked(driver.cuModuleGetFunction(module, self.entry.encode()))
            static = checked(driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            room = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            checked(
                driver.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
            )
        return function

    def bind(
        self,
        grid: int | Sequence[int],
        block: int,
        /,
        *,
        shared_bytes: int = 0,
        stream_state: Callable[[int], StreamState] | None = None,
        **fields: object,
    ) -> Launch:
        """Pack the fields now, and return the launch. An empty grid launches nothing.

        A pointer takes a Tensor or an address, a TensorRef a Tensor, and another struct a dict. With
        `stream_state=handle.stream_state`, the field `state` gets the words of each launch's own stream.
        """
        blocks = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if 0 in blocks:
            return lambda stream: None
        buffer = bytearray(self._params.size)
        self._params.pack(buffer, 0, fields if stream_state is None else {**fields, "state": None})
        # The driver reads the struct through an array of one pointer.
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))
        launch_kernel, geometry = api().cuLaunchKernel, (self._function, *blocks, block, 1, 1, shared_bytes)
        address, packed_for = ctypes.addressof(pointers), None

        def launch(stream: int) -> None:
            nonlocal packed_for
            if stream_state is not None and stream != packed_for:
                offset, state = self._params.fields["state"]
                state.pack(buffer, offset, stream_state(stream)._asdict())
                packed_for = stream
            result = launch_kernel(*geometry, stream, address, 0)
            if result[0]:
                checked(result)

        launch.keeps_alive = pointers  # type: ignore[attr-defined]
        return launch


load_kernel = cache(Kernel)
