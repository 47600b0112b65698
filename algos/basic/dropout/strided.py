from ....handle.layout import ceil_div
from ....opr.basic.dropout import DropoutBackward, DropoutForward, DropoutParam
from ....opr.basic.random_state import recorded_state
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ...toolkit.dropout import dropout_fields
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.strided import THREADS, Walk, grid_for


@register_algorithm(DropoutForward, device="cuda", priority=50)
@register_algorithm(DropoutBackward, device="cuda", priority=50)
class StridedDropout(KernelAlgorithm[DropoutParam]):
    name = "strided"

    def prepare(self, args: Args[DropoutParam], config: None) -> Binder:
        names = args.operator.outputs[0], args.operator.inputs[0]
        dst, src = (args.layouts[name] for name in names)
        kernel = self.load(args, "dropout_strided", Elem=src.dtype)
        *outer, rows, columns = (1, 1, 1, *src.shape)[-max(src.ndim, 3) :]
        dst_steps, src_steps = ((0, 0, 0, *layout.strides)[-len(outer) - 2 :] for layout in (dst, src))
        # Not Walk.over: planes are numbered in row-major order, whatever their order in memory.
        planes = Walk(tuple(outer), (dst_steps[:-2], src_steps[:-2]))
        grid = grid_for(planes.count * 8 * ceil_div(rows, 16) * ceil_div(columns, 16), args.cuda.gpu)
        return lambda tensors, _: kernel.bind(
            grid,
            THREADS,
            **planes.fields(dst=tensors[names[0]], src=tensors[names[1]]),
            dst_steps=dst_steps[-2:],
            src_steps=src_steps[-2:],
            rows=rows,
            columns=columns,
            first_plane=args.param.first_plane,
            rule=dropout_fields(args.param.drop_prob, recorded_state(tensors.get("reservespace"))),
        )
