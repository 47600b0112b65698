"""Bad values that kernels meet. They write to the host's memory, so that the host learns of them without waiting."""

import ctypes
from functools import cache

from ..errors import ArgumentError
from .lasting import Slots, lasting_memory

# In the order of `Fault` in algos/include/params.cuh: whom a kernel names, and what is wrong.
_FAULTS = (
    ("sequence", "its length in seqlens_* or cu_seqlens_* is negative, past its tensor, or over max_seqlen_*"),
    ("sequence", "its row of page_table or v_page_table holds a page number outside the pool"),
    (
        "sequence",
        "its length in cache_seqlens or seqlens_k, with any new tokens, does not fit the cache or the rotary tables",
    ),
    ("sequence", "cache_indirection gives it a beam that does not exist"),
    ("output channel", "its filter_scale is not positive and finite"),
)
_Words = ctypes.c_int32 * (1 + len(_FAULTS))
_RECORD_BYTES = 64


@cache
def _records(ordinal: int) -> Slots:
    return Slots(lasting_memory(ordinal).on_host, _RECORD_BYTES, 1024)


class FaultRecord:
    """Of one handle. The first word has a bit for each fault, which a kernel may OR in. Then each fault has a word: 0
    if it was not met, else the index named plus 1, or -1 for no index."""

    def __init__(self, ordinal: int) -> None:
        self.address = _records(ordinal).take()
        self._words = memoryview(_Words.from_address(self.address)).cast("B").cast("i")

    def raise_if_any(self) -> None:
        if not any(self._words):
            return
        found, bits, self._words[0] = [], self._words[0], 0
        for index, (subject, rule) in enumerate(_FAULTS):
            if word := self._words[1 + index] or -(bits >> index & 1):
                self._words[1 + index] = 0
                found.append(f"{subject} {word - 1}: {rule}" if word > 0 else f"some {subject}: {rule}")
        raise ArgumentError(f"an earlier call met a bad value on the device, and has no result for {'; '.join(found)}")
