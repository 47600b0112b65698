from ....opr.basic.elementwise import Add
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, Walk, grid_for


@register_algorithm(Add, device="cuda", priority=50)
class StridedAdd(KernelAlgorithm[Param]):
    name = "strided"

    def prepare(self, args: Args[Param], config: None) -> Binder:
        kernel = self.load(args, "add_strided", Elem=args.layouts["dst"].dtype)
        walk = Walk.over_layouts(*(args.layouts[name] for name in ("dst", "a", "b")))
        grid = grid_for(walk.count, args.cuda.gpu)
        return lambda t, _: kernel.bind(grid, THREADS, **walk.fields(dst=t["dst"], a=t["a"], b=t["b"]))
