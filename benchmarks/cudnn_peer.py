"""cuDNN's graph API as a peer, on the fastest of its first plans."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import Replay, alternate

_PLANS_TRIED, _ROUNDS = 8, 3


class CudnnGraph:
    def __init__(self, io_type: str = "BFLOAT16") -> None:
        import cudnn

        self._cudnn, types = cudnn, cudnn.data_type
        self._library = cudnn.create_handle()
        self.graph = cudnn.pygraph(
            io_data_type=getattr(types, io_type),
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=self._library,
        )
        self._constants: dict[Any, torch.Tensor] = {}

    def data_type(self, name: str) -> Any:
        return getattr(self._cudnn.data_type, name)

    def constant(self, values: torch.Tensor) -> Any:
        """A node that every call fills with `values`."""
        node = self.graph.tensor_like(values)
        self._constants[node] = values
        return node

    def vector(self, values: torch.Tensor) -> Any:
        return self.constant(values.view(-1, 1, 1, 1))

    def fastest(
        self, inputs: list[Any], output: Any, sample: list[torch.Tensor], like: torch.Tensor | None = None
    ) -> Callable[..., torch.Tensor]:
        """A function of tensors for the `inputs`. Its result is laid out as `like`, or else as the first of them."""
        cudnn, graph, library = self._cudnn, self.graph, self._library
        cudnn.set_stream(handle=library, stream=torch.cuda.current_stream().cuda_stream)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

        def run(plan: int, *tensors: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(tensors[0] if like is None else like)
            bound = self._constants | dict(zip([*inputs, output], [*tensors, out], strict=True))
            graph.execute_plan_at_index(bound, workspace, plan, handle=library)
            return out

        replays = {}
        for plan in range(min(graph.get_execution_plan_count(), _PLANS_TRIED)):
            try:
                graph.build_plan_at_index(plan)
            except (cudnn.cudnnGraphNotSupportedError, NotImplementedError, ImportError):  # the frontend's declines
                continue
            if graph.get_workspace_size_plan_at_index(plan) <= workspace.numel():
                replays[plan] = Replay([partial(run, plan, *sample)])
        times = alternate(replays, _ROUNDS)
        return partial(run, min(times, key=times.__getitem__))
