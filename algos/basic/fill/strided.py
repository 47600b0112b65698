from ....opr.basic.elementwise import Fill, FillParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, Walk, grid_for


@register_algorithm(Fill, device="cuda", priority=50)
class StridedFill(KernelAlgorithm[FillParam]):
    name = "strided"

    def prepare(self, args: Args[FillParam], config: None) -> Binder:
        kernel = self.load(args, "fill_strided", Elem=args.layouts["dst"].dtype)
        walk = Walk.over_layouts(args.layouts["dst"])
        grid = grid_for(walk.count, args.cuda.gpu)
        return lambda t, _: kernel.bind(grid, THREADS, **walk.fields(dst=t["dst"]), value=args.param.value)
