from ...opr.algorithm import Args, Binder, register_algorithm
from ...opr.softmax import SoftmaxForward, SoftmaxParam
from ..common.kernel_algorithm import KernelAlgorithm
from ..common.strided import THREADS, Walk, grid_for


@register_algorithm(SoftmaxForward, device="cuda", priority=50)
class WarpSoftmax(KernelAlgorithm[SoftmaxParam]):
    name = "warp_rows"

    def prepare(self, args: Args[SoftmaxParam], config: None) -> Binder:
        dst, src, axis = args.layouts["dst"], args.layouts["src"], args.param.axis
        kernel = self.load(args, "softmax_warp", Elem=src.dtype)
        rows = list(src.shape)
        rows[axis] = 1
        walk = Walk.over(tuple(rows), [dst.strides, src.strides])
        grid = grid_for(32 * walk.count, args.cuda.gpu)
        return lambda t, _: kernel.bind(
            grid,
            THREADS,
            **walk.fields(dst=t["dst"], src=t["src"]),
            width=src.shape[axis],
            dst_step=dst.strides[axis],
            src_step=src.strides[axis],
        )
