from ....handle.attribute import Attribute
from ....opr.attention.window_starts import WindowStarts, WindowStartsParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, grid_for
from ..shared.fields import reach, sequences_fields
from .naive import NaiveWindowStarts


@register_algorithm(WindowStarts, device="cuda", priority=50)
class ThreadsWindowStarts(KernelAlgorithm[WindowStartsParam]):
    name = "threads"
    takes = NaiveWindowStarts.takes
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[WindowStartsParam], config: None) -> Binder:
        kernel = self.load(args, "window_starts_threads")
        queries, keys = WindowStarts.sequences(args.param, args.layouts)
        return lambda tensors, _: kernel.bind(
            grid_for(keys.batch, args.cuda.gpu),
            THREADS,
            state=args.cuda.fault_state,
            queries=sequences_fields(queries, tensors),
            keys=sequences_fields(keys, tensors),
            starts=tensors["starts"],
            keys_before=reach(args.param.window_left),
        )
