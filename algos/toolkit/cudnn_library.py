"""cuDNN's graph API, if it is installed."""

import gc
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from ...handle.base import Handle, Launch
from ...handle.cuda.driver import context_of
from ...handle.layout import TensorLayout
from ...opr.core.algorithm import Args, Availability, P, Unavailable
from ...opr.core.memos import memos_of
from .devices import has_real_gpu
from .vendor import or_unavailable, raising_device_errors, register_library

# 9.10.0 and 9.10.1 have broken attention, and earlier ones refuse features that the algorithms pass on.
OLDEST_BACKEND = 91002
OLDEST_FRONTEND = (1, 26)
# Parts of the names of the frontend's own engines, which it compiles with the CUTLASS DSL where that is installed.
# What the algorithms promise and decline is known only of the cuDNN library's engines.
FRONTEND_ENGINES = ["sdpa_fwd_", "sdpa_bwd_", "frost_"]
_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "qint8": "INT8", "int32": "INT32"}
_INSTALL = "install oprkit's cudnn12 or cudnn13 extra"


@cache
def frontend() -> Any:
    import cudnn
    from cuda import pathfinder

    # cuDNN opens these by their bare names, which misses pip's copies. Without cuBLASLt it aborts the process.
    for name in ("cudart", "cublasLt", "nvrtc"):
        pathfinder.load_nvidia_dynamic_lib(name)
    return cudnn


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


@cache
def check_installation() -> Availability:
    return or_unavailable(_check_versions, "cuDNN did not load", _INSTALL)


def _check_versions() -> Availability:
    backend, version = frontend().backend_version(), frontend().__version__
    if _release(version) < OLDEST_FRONTEND:
        return Unavailable(f"nvidia-cudnn-frontend is {version}, older than 1.26; {_INSTALL}")
    if backend < OLDEST_BACKEND:
        return Unavailable(
            f"cuDNN is {backend // 10000}.{backend // 100 % 100}.{backend % 100}, older than 9.10.2; {_INSTALL}"
        )
    return True


def builds_attention_backward() -> Availability:
    """Frontend 1.26 gives that graph an attribute which older backends reject."""
    if _release(frontend().__version__) < (1, 27) and frontend().backend_version() < 92200:
        return Unavailable("the backward pass needs nvidia-cudnn-frontend 1.27 or cuDNN 9.22; upgrade either")
    return True


def _version() -> str | Unavailable:
    return check_installation() and or_unavailable(
        lambda: f"{frontend().backend_version_string()} (frontend {frontend().__version__})", "cuDNN gave no version"
    )


register_library("cuDNN", _version)


def has_cudnn(handle: Handle) -> Availability:
    return has_real_gpu(handle) and check_installation()


def library_handle(handle: Handle) -> Any:
    """Opaque: a number in some releases of the frontend, and an object in others."""
    return handle.resource("cudnn", frontend().create_handle)


def data_type(layout: TensorLayout) -> Any:
    return getattr(frontend().data_type, _DATA_TYPES[layout.dtype.name])


def build_plan(graph: Any, unwanted_notes: Iterable[str] = ()) -> None:
    """Build the first of the cuDNN library's plans that has none of these numerical notes."""
    cudnn = frontend()
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_engines(FRONTEND_ENGINES)
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in unwanted_notes])
    graph.check_support()
    graph.build_plans()


class BuiltGraph:
    """A graph with its plan, of which this is the only owner. `uids` numbers its tensors, by name."""

    def __init__(self, handle: Handle, graph: Any, uids: Mapping[str, int]) -> None:
        self.workspace_bytes: int = graph.get_workspace_size()
        self._library, self._uids, self._held = library_handle(handle), uids, [graph]
        context_of(handle.device.ordinal).release_with(self, self._held.clear)
        gc.collect()  # the frontend leaves a cycle that also holds the plan

    def bind(self, addresses: Mapping[str, int], workspace: int) -> Launch:
        set_stream, pointers = frontend().set_stream, {uid: addresses[name] for name, uid in self._uids.items()}

        def launch(stream: int) -> None:
            set_stream(handle=self._library, stream=stream)
            self._held[0].execute(pointers, workspace, handle=self._library)

        return raising_device_errors("cuDNN", launch)


def kept_graph(args: Args[P], build: Callable[[Args[P]], BuiltGraph]) -> BuiltGraph | Unavailable:
    """What `build` makes, or cuDNN's reason for refusing. Building takes about a second, so the handle keeps either."""

    def plan() -> BuiltGraph:
        with args.handle.activate():
            # Planning asks the driver about the stream of the last launch, which may have been destroyed since.
            frontend().set_stream(handle=library_handle(args.handle), stream=0)
            return build(args)

    return memos_of(args.handle).vendor_plans.get((build, args.key), lambda: or_unavailable(plan, "cuDNN refuses it"))
