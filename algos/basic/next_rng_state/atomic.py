from ....handle.attribute import Attribute
from ....opr.basic.random_state import NextRngState, NextRngStateParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm


@register_algorithm(NextRngState, device="cuda", priority=50)
class AtomicNextRngState(KernelAlgorithm[NextRngStateParam]):
    name = "atomic"
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[NextRngStateParam], config: None) -> Binder:
        kernel = self.load(args, "next_rng_state")
        return lambda t, _: kernel.bind(1, 1, counter=t["counter"], rng_state=t["rng_state"], seed=args.param.seed)
