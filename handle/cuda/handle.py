"""The CUDA handle."""

import ctypes
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ..base import COUNTER, Handle, Launch
from ..device import Device, Stream, as_stream
from ..errors import DeviceError
from ..interop import any_torch
from ..launches import Launches, parts_of
from ..tensor import Tensor
from . import memory, nvrtc
from .driver import api, checked, context_of, quick_library
from .faults import FaultRecord
from .kernel import Kernel, load_kernel
from .lasting import Slots, lasting_memory
from .launch import KernelLaunch, has_only_kernels
from .nvrtc import Constant
from .retention import retention_of
from .stream_state import StreamState, StreamStates

OLDEST_SM = 80
_POLLS_A_SWEEP = 256  # a sweep looks at every graph that is alive


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU that algorithms may depend on, as in `CudaHandle.gpu`.

    Attributes:
        name: The model's name.
        sm: The compute capability, as 90 for 9.0.
        sm_count: The number of streaming multiprocessors (SMs).
        shared_bytes: The most shared memory that one block can have.
        l2_bytes: The size of the L2 cache.
        unoffered_shared_bytes: On a `PosingHandle` with `real_size`, how much more shared memory the real GPU has than
            `shared_bytes`. One block cannot use it, but it lets more blocks run at once. Otherwise 0.
    """

    name: str
    sm: int
    sm_count: int
    shared_bytes: int
    l2_bytes: int
    unoffered_shared_bytes: int = 0

    @property
    def arch(self) -> str:
        """The architecture that kernels are compiled for, such as "sm_80"; on Hopper "sm_90a"."""
        return "sm_90a" if self.sm == 90 else f"sm_{self.sm}"


def _describe(ordinal: int) -> Gpu:
    context = context_of(ordinal)
    return Gpu(
        name=checked(api().cuDeviceGetName(128, context.device)).split(b"\0")[0].decode(),
        sm=10 * context.attribute("COMPUTE_CAPABILITY_MAJOR") + context.attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=context.attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=context.attribute("L2_CACHE_SIZE"),
    )


@cache
def _counters(ordinal: int) -> Slots:
    return Slots(lasting_memory(ordinal).on_device, COUNTER.nbytes, 8192)


class CudaHandle(Handle):
    """The `Handle` of an NVIDIA GPU of sm_80 or newer. It also compiles kernels.

    Get one from `create_handle`. An algorithm finds it in `args.cuda`.

    Attributes:
        gpu: The GPU's properties, a `Gpu`.
    """

    def __init__(self, device: Device, stream: object = None) -> None:
        super().__init__(device, stream)
        self._context = context_of(device.ordinal)
        self.gpu = _describe(device.ordinal)
        if self.gpu.sm < OLDEST_SM:
            raise DeviceError(f"{device} is a {self.gpu.name} (sm_{self.gpu.sm}); oprkit needs sm_{OLDEST_SM} or newer")
        nvrtc.version()  # a missing compiler is reported now, not at the first kernel
        importlib.import_module("cupy")  # likewise; from here on it is in sys.modules
        self._faults, self._retention = FaultRecord(device.ordinal), retention_of(device.ordinal)
        self._states = StreamStates(device.ordinal, self._faults.address)
        self._polls = itertools.count(1)

    def activate(self) -> AbstractContextManager[object]:
        return self._context

    def _launcher(self, launch: Launch, follows_torch: bool) -> Callable[[object], None]:
        if not has_only_kernels(launch):
            # A vendor's kernels are unloaded with its plan or its handle, so a graph that has them needs those too.
            needed = (self, launch)
            launch = Launches((launch, lambda stream: self._retention.keep_if_captured(stream, needed)))
        context, ordinal, address = self._context, self.device.ordinal, self._context.address
        get_context, current = quick_library().cuCtxGetCurrent, (ctypes.c_void_p * 1)()
        torch_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream if follows_torch else None
        cupy_stream = sys.modules["cupy"].cuda.get_current_stream
        # Python calls a bound method sooner than it does an object.
        parts = [part.__call__ if type(part) is KernelLaunch else part for part in parts_of(launch)]

        # Every call of a bound step runs this, so it looks nothing up.
        def run(stream: object) -> None:
            if stream is not None or self._stream:
                pointer = as_stream(self._stream if stream is None else stream).pointer
            else:
                pointer = torch_stream(ordinal) if torch_stream else cupy_stream(ordinal).ptr
            get_context(current)
            if current[0] != address:
                with context:
                    return launch(pointer)
            for part in parts:
                part(pointer)

        return run

    def _stream_address(self, follows_torch: bool) -> int:
        if follows_torch:
            # The public call builds a Stream object, which costs as much as a launch.
            return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device.ordinal))
        return int(sys.modules["cupy"].cuda.get_current_stream(self.device.ordinal).ptr)

    def load_kernel(self, path: Path, entry: str, **constants: Constant) -> Kernel:
        """Compile a CUDA kernel with NVRTC, or fetch it from the in-memory or on-disk cache.

        In the source, `#include "name"` is relative to the file, and `#include <oprkit/name>` reaches oprkit's headers.
        CUDA's own headers are not available. Functions are device functions by default.

        Args:
            path: The source file.
            entry: The name of an `extern "C"` kernel in it that takes one struct by value.
            **constants: Compile-time constants. The source sees an int or a bool as a `constexpr`, a `DType` as its
                element type from `<oprkit/numeric.cuh>`, and a `GeneratedSource` as a macro.

        Raises:
            CompileError: A file is missing, the kernel's struct cannot be parsed, or compilation fails.
            ArgumentTypeError: A constant is of another type.
        """
        return self._load_kernel(Path(path), entry, nvrtc.declare(constants))

    def _load_kernel(self, path: Path, entry: str, declarations: str) -> Kernel:
        return load_kernel(path, entry, self.gpu.arch, declarations, self.device.ordinal)

    def stream_state(self, stream: int) -> StreamState:
        """Return the addresses of the handle's fault record and of the work counters for a launch on `stream`.

        Pass the method itself to `Kernel.bind`, as `stream_state=handle.stream_state`, for a kernel that uses the
        counters in its field `ok::StreamState state`.
        """
        return self._states.for_launch(stream)

    @property
    def fault_state(self) -> dict[str, int]:
        """The value for a kernel's `ok::StreamState` field, if it reports faults and uses no work counters.

        Such a kernel is quicker to launch than one that is bound with `stream_state`.
        """
        return {"faults": self._faults.address, "counters": 0}

    def clear(self, tensor: Tensor) -> None:
        memory.clear(tensor)

    def synchronize(self) -> None:
        self._context.synchronize()
        self._retention.drop_with_dead_graphs()
        self.poll()

    def poll(self) -> None:
        if self._retention.pending:
            self._retention.drop_finished()
        if next(self._polls) % _POLLS_A_SWEEP == 0:
            self._retention.drop_with_dead_graphs()
        if (faults := self._faults).read() != faults.clean:
            faults.raise_faults()

    def _keep_for_launch(self, needed: object, stream: object, follows_torch: bool) -> None:
        chosen = self._stream if stream is None else as_stream(stream)
        self._retention.keep(chosen.pointer if chosen else self._stream_address(follows_torch), needed)

    def _new_counter(self) -> Tensor:
        return Tensor(_counters(self.device.ordinal).take(), COUNTER, self.device)

    def _current_stream(self, arrays: Iterable[object]) -> Stream:
        if any_torch(arrays):
            return Stream(self._stream_address(follows_torch=True))
        current = sys.modules["cupy"].cuda.get_current_stream(self.device.ordinal)
        return Stream(current.ptr, current)

    def _allocate_bytes(self, size: int, stream: object, arrays: Iterable[object]) -> tuple[int, object, Stream]:
        if stream is None and self._stream is None and any_torch(arrays):
            torch = sys.modules["torch"]
            owner = torch.empty(size, dtype=torch.uint8, device=self._torch_device)
            return owner.data_ptr(), owner, Stream(self._stream_address(follows_torch=True))
        pointer = memory.allocate(size, self.device, target := self.launch_stream(stream, arrays))
        return pointer.ptr, pointer, target

    @cached_property
    def _torch_device(self) -> object:
        return sys.modules["torch"].device(str(self.device))
