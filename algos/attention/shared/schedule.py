"""The host side of tile_scheduler.cuh."""

from typing import NamedTuple

from ....handle.cuda.handle import Gpu


class Schedule(NamedTuple):
    heads_a_section: int
    last_heads: int = 0
    dynamic: bool = True


def l2_room(gpu: Gpu) -> int:
    """The bytes that all SMs can keep in L2 together. Each half of it holds a copy of what they read."""
    return gpu.l2_bytes * 2 // 5
