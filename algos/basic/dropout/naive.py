from ....opr.basic.dropout import DropoutBackward, DropoutForward, DropoutParam
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Tensors, register_algorithm
from ...toolkit.dropout import apply_dropout
from ...toolkit.naive import NAIVE_PRIORITY, NaiveAlgorithm, real_values


@register_algorithm(DropoutForward, device="cpu", priority=NAIVE_PRIORITY)
@register_algorithm(DropoutBackward, device="cpu", priority=NAIVE_PRIORITY)
class NaiveDropout(NaiveAlgorithm[DropoutParam]):
    def compute(self, args: Args[DropoutParam], tensors: Tensors) -> None:
        source, target = (tensors[name] for name in (("src", "dst") if "src" in tensors else ("diff", "grad")))
        target.numpy()[...] = apply_dropout(
            args.param, recorded_state(tensors.get("reservespace")), real_values(source)
        )
