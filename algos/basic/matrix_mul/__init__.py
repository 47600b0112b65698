"""Algorithms of MatrixMul."""

from . import cublaslt, naive, simt, wgmma
