from ....opr.attention.forward import keys_in_use
from ....opr.attention.scores import ScoreParam
from ....opr.attention.window_starts import WindowStarts, WindowStartsParam
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ....opr.core.takes import Takes
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm


@register_algorithm(WindowStarts, device="cpu", priority=NAIVE_PRIORITY)
class NaiveWindowStarts(NaiveAlgorithm[WindowStartsParam]):
    takes = Takes(inputs=WindowStarts.inputs, params=("window_left", "queries"))

    def compute(self, args: Args[WindowStartsParam], tensors: Tensors) -> None:
        window = ScoreParam(window_left=args.param.window_left)
        spans = zip(*(side.read(tensors) for side in WindowStarts.sequences(args.param, args.layouts)), strict=True)
        tensors["starts"].numpy()[...] = [keys_in_use(window, len(queries), len(keys)).start for queries, keys in spans]
