"""An H100 that compiles nothing and has no memory, and records the bytes of each launch in place of running it."""

import ctypes
import hashlib
import itertools
import zlib
from functools import cache
from types import SimpleNamespace

import oprkit as ok
from oprkit.handle.cuda import handle as cuda_handle
from oprkit.handle.cuda import kernel, launch, nvrtc, tensor_map
from oprkit.handle.device import DEFAULT_STREAM
from oprkit.handle.registry import registry
from oprkit.handle.symbols import lifted
from oprkit.opr.core.tuning.rig import Rig
from oprkit.testing import OfflineHandle


class NamedKernel(kernel.Kernel):
    def __init__(self, path, entry, arch, declarations, ordinal):
        super().__init__(path, entry, arch, declarations, ordinal)
        self._function = zlib.crc32(f"{path} {entry} {declarations}".encode())
        SIZES[self._function] = self._params.size


SIZES = {}
load_kernel = cache(NamedKernel)


class RecordingGpu(OfflineHandle):
    can_launch = True

    def __init__(self, monkeypatch):
        super().__init__("sm_90")
        self.launches, self._blocks = [], itertools.count(1)
        self.resource(Rig, lambda: Rig(self))
        encode = lifted(lambda *described: hashlib.shake_128(repr(described).encode()).digest(120))
        monkeypatch.setattr(nvrtc, "compile_source", lambda *source: nvrtc.Binary(b"", ""))
        monkeypatch.setattr(cuda_handle, "load_kernel", load_kernel)
        monkeypatch.setattr(launch, "library", lambda: SimpleNamespace(cuLaunchKernelEx=self._record))
        monkeypatch.setattr(tensor_map, "_tiled", encode)
        monkeypatch.setattr(tensor_map, "_im2col", encode)
        for each in (each for operator in registry.operators() for each in registry.algorithms(operator, "cuda")):
            if each.name in ("cudnn", "cublaslt"):
                monkeypatch.setattr(type(each), "is_supported", lambda *_: ok.Unavailable("it needs a GPU"))

    def _record(self, config, function, parameters, extra):
        geometry = tuple(config._obj.geometry)
        self.launches.append((function.value, geometry, ctypes.string_at(parameters[0], SIZES[function.value])))
        return 0

    def recorded(self, call):
        self.launches.clear()
        call()
        return list(self.launches)

    def place(self, layout, offset=0):
        """A tensor of exactly this layout, at an address that nothing has had."""
        address = (next(self._blocks) * 7919 % 100_003 << 38) + 256 + offset + layout.alignment % 256
        return ok.Tensor(address, layout, self.device)

    fault_state = property(lambda self: {"faults": 64, "counters": 0})

    def stream_state(self, stream):
        return 64, 128

    def _launcher(self, launch, follows_torch):
        return lambda stream: launch(0)

    def _current_stream(self, arrays):
        return DEFAULT_STREAM

    def _new_counter(self):
        return self.place(ok.TensorLayout((), ok.int64, alignment=8))

    def _allocate_bytes(self, size, stream, arrays):
        return self.place(ok.TensorLayout((size,), ok.uint8)).ptr, None, None
