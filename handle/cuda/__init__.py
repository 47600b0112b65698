"""The CUDA side of a handle. These modules import CuPy and cuda-bindings only when first used."""
