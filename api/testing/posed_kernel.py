"""A kernel that was compiled for another GPU than the one that runs it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..handle.base import Launch
from ..handle.cuda.handle import Gpu
from ..handle.cuda.kernel import Kernel
from ..handle.errors import DeviceError
from ..handle.launches import parts_of


class PosedKernel(Kernel):
    """That GPU's PTX, within its shared memory. It never starts early: before sm_90, PTX has no way to wait."""

    def __init__(self, path: Path, entry: str, arch: str, declarations: str, ordinal: int, most_shared: int) -> None:
        super().__init__(path, entry, arch.replace("sm_", "compute_"), declarations, ordinal)
        self._arch, self._most_shared, self._can_start_early = arch, most_shared, False

    def bind(self, grid: int | Sequence[int], block: int, /, *, shared_bytes: int = 0, **others: Any) -> Launch:
        launch = super().bind(grid, block, shared_bytes=shared_bytes, **others)
        if parts_of(launch) and (needed := self._static_shared_bytes + shared_bytes) > self._most_shared:
            raise DeviceError(
                f"{self.entry} asks for {needed} bytes of shared memory; a block has {self._most_shared} "
                f"on {self._arch}, which the GPU is posing as"
            )
        return launch


_load = cache(PosedKernel)


def load_posed_kernel(path: Path, entry: str, gpu: Gpu, declarations: str, ordinal: int) -> Kernel:
    return _load(path, entry, gpu.arch, declarations, ordinal, gpu.shared_bytes)
