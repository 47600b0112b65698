"""Keeping objects alive for the work that uses them: until a stream has run it, or as long as a graph holds it."""

import ctypes
import threading
from collections import deque
from functools import cache
from typing import Any, NamedTuple

from .driver import LEGACY_STREAM, api, checked, context_of, is_capturing, library, raise_error
from .lasting import Slots

_SEMAPHORE_BYTES = 32
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


# The driver may post one after Python has shut down.
_semaphores = Slots(lambda size: _libc().malloc(size), _SEMAPHORE_BYTES, 128)


class _GraphsObjects(NamedTuple):
    semaphore: ctypes.c_void_p
    """The driver posts it once the graph, its copies and their launches are all gone. A Python callback in its place
    would need the GIL on a thread of the driver's."""
    objects: list[object]


class Retention:
    """Of one GPU. What is no longer needed is dropped at later calls, none of which waits for the device."""

    def __init__(self, ordinal: int) -> None:
        self._context, self._lock = context_of(ordinal), threading.RLock()
        self.pending: deque[tuple[Any, object]] = deque()
        """Events, each with what may be dropped after it."""
        self._by_capture: dict[int, _GraphsObjects] = {}

    def keep(self, stream: int, needed: object) -> None:
        """For the work that has been queued on `stream`, or captured from it."""
        driver = api()
        with self._context:
            if is_capturing(stream):
                return self._keep_with_graph(stream, needed)
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            checked(driver.cuEventRecord(event, stream))
        self.pending.append((event, needed))
        self.drop_finished()

    def keep_if_captured(self, stream: int, needed: object) -> None:
        if stream > LEGACY_STREAM:
            with self._context:
                if is_capturing(stream):
                    self._keep_with_graph(stream, needed)

    def drop_finished(self) -> None:
        driver = api()
        with self._lock, self._context.beside_captures():
            while self.pending and driver.cuEventQuery(self.pending[0][0])[0] != driver.CUresult.CUDA_ERROR_NOT_READY:
                driver.cuEventDestroy(self.pending.popleft()[0])

    def drop_with_dead_graphs(self) -> None:
        with self._lock, self._context.beside_captures():
            for capture, (semaphore, _) in list(self._by_capture.items()):
                if _libc().sem_trywait(semaphore) == 0:
                    del self._by_capture[capture]
                    _semaphores.give_back(int(semaphore.value or 0))

    def _keep_with_graph(self, stream: int, needed: object) -> None:
        status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        answers = map(ctypes.byref, (status, capture, graph))
        if code := library().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *answers, None, None):
            raise_error(code)
        with self._lock:
            if capture.value not in self._by_capture:
                self.drop_with_dead_graphs()
                self._by_capture[capture.value] = _GraphsObjects(_posted_after(graph), [])
            self._by_capture[capture.value].objects.append(needed)


def _posted_after(graph: ctypes.c_void_p) -> ctypes.c_void_p:
    """A new semaphore, owned by the graph as a user object. If the graph takes none, it is never posted."""
    semaphore, user_object, driver = ctypes.c_void_p(_semaphores.take()), ctypes.c_void_p(), library()
    _libc().sem_init(semaphore, 0, 0)
    if code := driver.cuUserObjectCreate(
        ctypes.byref(user_object), semaphore, _libc().sem_post, 1, _NO_DESTRUCTOR_SYNC
    ):
        raise_error(code)
    driver.cuGraphRetainUserObject(graph, user_object, 1, _MOVE_REFERENCE)
    return semaphore


retention_of = cache(Retention)
