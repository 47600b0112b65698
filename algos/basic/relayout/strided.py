from ....handle.attribute import Attribute
from ....handle.layout import TensorLayout
from ....handle.symbols import gcd
from ....opr.basic.elementwise import Relayout
from ....opr.core.algorithm import Args, Binder, register_algorithm
from ....opr.core.param import Param
from ...toolkit.kernel_algorithm import KernelAlgorithm
from ...toolkit.quantized import WITH_ZERO_POINTS
from ...toolkit.strided import THREADS, Walk, grid_for


def _in_words(dst: TensorLayout, src: TensorLayout) -> tuple[Walk, int]:
    """The copy in units of the widest word that divides every run of contiguous bytes and every address."""
    walk, size = Walk.over_layouts(dst, src), dst.dtype.itemsize
    if any(strides[-1] != 1 for strides in walk.strides):
        return walk, size
    outer_steps = [step for strides in walk.strides for step in strides[:-1]]
    elements = gcd(*(limit // size for limit in (16, dst.alignment, src.alignment)), walk.shape[-1], *outer_steps)
    strides = tuple((*(step // elements for step in strides[:-1]), 1) for strides in walk.strides)
    return Walk((*walk.shape[:-1], walk.shape[-1] // elements), strides), elements * size


@register_algorithm(Relayout, device="cuda", priority=50)
class StridedRelayout(KernelAlgorithm[Param]):
    name = "strided"
    takes = WITH_ZERO_POINTS
    attribute = Attribute.REPRODUCIBLE | Attribute.EXACT

    def prepare(self, args: Args[Param], config: None) -> Binder:
        kernel = self.load(args, "relayout_strided")
        walk, word_bytes = _in_words(args.layouts["dst"], args.layouts["src"])
        grid = grid_for(walk.count, args.cuda.gpu)
        return lambda t, _: kernel.bind(grid, THREADS, **walk.fields(dst=t["dst"], src=t["src"]), word_bytes=word_bytes)
