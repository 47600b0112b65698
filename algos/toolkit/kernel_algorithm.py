"""The base of algorithms that launch oprkit's own kernels."""

import inspect
from pathlib import Path

from ...handle.attribute import Attribute
from ...handle.cuda.kernel import Kernel
from ...handle.cuda.nvrtc import Constant
from ...opr.core.algorithm import Algorithm, Args, P


class KernelAlgorithm(Algorithm[P]):
    """The base of algorithms that launch kernels from a `.cuh` file beside their module.

    It is `REPRODUCIBLE` and `traceable`, unless a subclass says otherwise. A subclass's `prepare` calls `load`, and
    returns a binder that calls `Kernel.bind`.
    """

    attribute = Attribute.REPRODUCIBLE
    traceable = True

    def load(self, args: Args[P], entry: str, **constants: Constant) -> Kernel:
        """Compile the kernel `entry`, as by `CudaHandle.load_kernel`. For a class in `x.py`, the source is `x.cuh`."""
        return args.cuda.load_kernel(Path(inspect.getfile(type(self))).with_suffix(".cuh"), entry, **constants)
