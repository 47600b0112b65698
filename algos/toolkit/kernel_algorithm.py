"""The base of algorithms that launch oprkit's own kernels."""

import inspect
from pathlib import Path

from ...handle.attribute import Attribute
from ...handle.cuda.kernel import Kernel
from ...handle.cuda.nvrtc import Constant
from ...opr.core.algorithm import Algorithm, Args, P


class KernelAlgorithm(Algorithm[P]):
    attribute = Attribute.REPRODUCIBLE
    traceable = True

    def load(self, args: Args[P], entry: str, **constants: Constant) -> Kernel:
        """A kernel from the `.cuh` file beside this algorithm's own."""
        return args.cuda.load_kernel(Path(inspect.getfile(type(self))).with_suffix(".cuh"), entry, **constants)
