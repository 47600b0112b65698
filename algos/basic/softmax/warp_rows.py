from ....opr.basic.softmax import SoftmaxBackward, SoftmaxForward, SoftmaxParam
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, Walk, grid_for


@register_algorithm(SoftmaxForward, device="cuda", priority=50)
@register_algorithm(SoftmaxBackward, device="cuda", priority=50)
class WarpSoftmax(KernelAlgorithm[SoftmaxParam]):
    name = "warp_rows"

    def prepare(self, args: Args[SoftmaxParam], config: None) -> Binder:
        names = ("grad", "dst", "diff") if args.operator.forward else ("dst", "src", "src")
        layouts, axis = [args.layouts[name] for name in names], args.param.axis
        entry = "softmax_backward_warp" if args.operator.forward else "softmax_warp"
        kernel = self.load(args, entry, Elem=layouts[0].dtype)
        rows = list(layouts[0].shape)
        width, rows[axis] = rows[axis], 1
        walk = Walk.over(tuple(rows), [layout.strides for layout in layouts])
        grid = grid_for(32 * walk.count, args.cuda.gpu)
        return lambda t, _: kernel.bind(
            grid,
            THREADS,
            **walk.fields(result=t[names[0]], source=t[names[1]], diff=t[names[2]]),
            width=width,
            steps=[layout.strides[axis] for layout in layouts],
        )
