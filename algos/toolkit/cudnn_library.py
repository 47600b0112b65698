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
    """Import and return the `cudnn` frontend module, and load the CUDA libraries it needs. Check `has_cudnn` first."""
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
    """Whether the installed cuDNN can build attention's backward graph: it needs frontend 1.27 or cuDNN 9.22."""
    if _release(frontend().__version__) < (1, 27) and frontend().backend_version() < 92200:
        return Unavailable("the backward pass needs nvidia-cudnn-frontend 1.27 or cuDNN 9.22; upgrade either")
    return True


def _version() -> str | Unavailable:
    return check_installation() and or_unavailable(
        lambda: f"{frontend().backend_version_string()} (frontend {frontend().__version__})", "cuDNN gave no version"
    )


register_library("cuDNN", _version)


def has_cudnn(handle: Handle) -> Availability:
    """Whether the handle has a real GPU, and cuDNN 9.10.2 and its frontend 1.26, or later; for `is_supported`."""
    return has_real_gpu(handle) and check_installation()


def library_handle(handle: Handle) -> Any:
    """Return the cuDNN handle of this oprkit handle, created on first use. Its type varies with the frontend."""
    return handle.resource("cudnn", frontend().create_handle)


def data_type(layout: TensorLayout) -> Any:
    """Return the `cudnn.data_type` of a float32, float16, bfloat16, qint8 or int32 layout. Others raise KeyError."""
    return getattr(frontend().data_type, _DATA_TYPES[layout.dtype.name])


def build_plan(graph: Any, unwanted_notes: Iterable[str] = ()) -> None:
    """Validate a `cudnn.pygraph`, and build the first plan that cuDNN's heuristics offer for it.

    Plans with any of `unwanted_notes`, which are names in `cudnn.numerical_note`, are skipped, and so are the
    frontend's own engines. If none is left, cuDNN's exception propagates.
    """
    cudnn = frontend()
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_engines(FRONTEND_ENGINES)
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in unwanted_notes])
    graph.check_support()
    graph.build_plans()


class BuiltGraph:
    """A cuDNN graph that is ready to launch.

    Args:
        handle: The handle that it runs on.
        graph: A `cudnn.pygraph` after `build_plan`. Keep no other reference to it, so that its plan is freed safely.
        uids: The uid of each of the graph's tensors, by name.

    Attributes:
        workspace_bytes: The workspace that its plan needs.
    """

    def __init__(self, handle: Handle, graph: Any, uids: Mapping[str, int]) -> None:
        self.workspace_bytes: int = graph.get_workspace_size()
        self._library, self._uids, self._held = library_handle(handle), uids, [graph]
        context_of(handle.device.ordinal).release_with(self, self._held.clear)
        gc.collect()  # the frontend leaves a cycle that also holds the plan

    def bind(self, addresses: Mapping[str, int], workspace: int) -> Launch:
        """Return the launch for these addresses of the tensors, by name, and of the workspace.

        The launch raises `DeviceError` if cuDNN fails.
        """
        set_stream, pointers = frontend().set_stream, {uid: addresses[name] for name, uid in self._uids.items()}

        def launch(stream: int) -> None:
            set_stream(handle=self._library, stream=stream)
            self._held[0].execute(pointers, workspace, handle=self._library)

        return raising_device_errors("cuDNN", launch)


def kept_graph(args: Args[P], build: Callable[[Args[P]], BuiltGraph]) -> BuiltGraph | Unavailable:
    """Return `build(args)`, or `Unavailable` with cuDNN's reason if that raises.

    Building takes about a second, so the handle caches either outcome by `build` and the problem, whatever the config.
    Pass the same function each time.
    """

    def plan() -> BuiltGraph:
        with args.handle.activate():
            # Planning asks the driver about the stream of the last launch, which may have been destroyed since.
            frontend().set_stream(handle=library_handle(args.handle), stream=0)
            return build(args)

    return memos_of(args.handle).vendor_plans.get((build, args.key), lambda: or_unavailable(plan, "cuDNN refuses it"))
