"""The host side of key_splits.cuh: how many shares to deal out, and the room for the parts' records."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ....handle.dtype import float32, int32
from ....handle.layout import TensorLayout, ceil_div
from ....handle.symbols import lifted, maximum, minimum
from ....handle.workspace import WorkspaceBundle

_COUNTS = (1, 2, 3, 4, 6, 8)
_MOST_PARTS, _FEWEST_BLOCKS, _HEADER_WORDS = 128, 2, 9  # as in key_splits.cuh
_MOST_WAVES = 4
"""Of parts. It bounds the workspace."""
# Measured, as the keys that a tile of 128 rows meets in as long a time, at head size 128.
_TO_START_A_PART, _TO_FILL_A_RECORD, _TO_START_MERGING = 170, 350, 450
# With few rows DRAM sets the pace. These shares of the SMs nearly fill it, and fill it.
_FEW_ROWS, _SMS_NEAR_DRAM, SMS_TO_FILL_DRAM = 64, 0.4, 0.7
_FEWEST_KEYS, _MOST_KEYS_TO_RISK, _FEW_QUERIES = 1024, 2048, 16


class Work(NamedTuple):
    """Of a launch, before any key is split."""

    tiles: int
    keys: int
    """The most that a tile meets."""
    seen: float
    """The share of those that a typical tile meets."""
    rows: int
    """The most that a tile has."""


@dataclass(frozen=True)
class KeySplits:
    shares: int
    tiles: int
    """At most, before they are split."""
    rows_a_record: int
    value_size: int
    is_packed: bool
    """Then a bad offset can make good sequences overlap, so that they have more tiles."""

    @property
    def most_records(self) -> int:
        """A split tile has over one share, and under one part more than it has shares."""
        return self.shares + (self.shares if self.is_packed else minimum(self.tiles, self.shares))

    @property
    def chunks(self) -> dict[str, TensorLayout]:
        records, rows = self.most_records, self.rows_a_record
        return {
            "records_used": TensorLayout((1,), int32),
            "headers": TensorLayout((records, _HEADER_WORDS), int32),
            "softmaxes": TensorLayout((records, rows, 2), float32),
            "contexts": TensorLayout((records, rows, self.value_size), float32),
        }

    def fields(self, bundle: WorkspaceBundle) -> dict[str, object]:
        """The bundle starts with `chunks`."""
        places = {name: bundle.get(index) for index, name in enumerate(self.chunks)}
        return {"shares": self.shares, "rows_a_record": self.rows_a_record, **places}


def _quickest(tiles: int, keys: int, seen: float, rows: int, sm_count: int) -> tuple[float, int]:
    """The time in keys, without that of the merge, and the parts of the longest tiles. Near lengths share a search,
    which would double the host's time for each new one."""
    return _search(tiles, round(keys / 128) * 128, round(seen * 32) / 32, rows, sm_count)


@lru_cache(maxsize=1024)
def _search(tiles: int, keys: int, seen: float, rows: int, sm_count: int) -> tuple[float, int]:
    fewest_busy = int(SMS_TO_FILL_DRAM * sm_count) if rows <= _FEW_ROWS else sm_count
    spare = 0 if seen == 1 else 0.5  # of a part, as a shorter tile's count is rounded up

    def time(count: int) -> float:
        fixed = _TO_START_A_PART + _TO_FILL_A_RECORD * rows / 128 * (count > 1)
        parts = int(tiles * max(count * seen + spare, 1))
        if spare and parts > sm_count:
            return (tiles * seen * keys + parts * fixed) / sm_count + (keys / count + fixed) / 2
        waves, last = divmod(parts, sm_count)
        turns = waves + (max(last, fewest_busy) / sm_count if last else 0)
        return turns * keys / count + ceil_div(parts, sm_count) * fixed

    in_one_wave = int((sm_count / tiles - spare) / seen), ceil_div(fewest_busy, tiles)
    most = min(keys // (_FEWEST_BLOCKS * 128), _MOST_PARTS, int(_MOST_WAVES * sm_count / (tiles * seen)))
    return min((round(time(count)), count) for count in {max(min(each, most), 1) for each in (*in_one_wave, *_COUNTS)})


@lifted
def is_worth_splitting(
    tiles: int, keys: int, seen: float, rows: int, queries: int | None, value_size: int, sm_count: int, unsplit: float
) -> bool:
    """The first four are a Work. `queries` is given if the keys are ragged, and `unsplit` is a time in keys."""
    # Lengths that the host cannot see may leave one long sequence to a single SM.
    if queries is not None and queries <= _FEW_QUERIES and keys > _MOST_KEYS_TO_RISK:
        return True
    if keys < _FEWEST_KEYS or not 0 < tiles < sm_count * (_SMS_NEAR_DRAM if rows <= _FEW_ROWS else 2):
        return False
    time, count = _quickest(tiles, keys, seen, rows, sm_count)
    return count > 1 and time + _TO_START_MERGING * 128 / max(value_size, 80) < unsplit


@lifted
def _quickest_count(tiles: int, keys: int, seen: float, rows: int, sm_count: int) -> int:
    return _quickest(tiles, keys, seen, rows, sm_count)[1]


def count_shares(work: Work, sm_count: int) -> int:
    """The fewest that give equal sequences the quickest number of parts. Its limits settle most of a trace's guards."""
    tiles, count = work.tiles, _quickest_count(maximum(work.tiles, 1), *work[1:], sm_count)
    return minimum(maximum((count - 1) * tiles + 1 + tiles // 64, maximum(tiles, 1)), 2 * _MOST_WAVES * sm_count)
