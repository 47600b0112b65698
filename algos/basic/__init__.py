"""The small operators' algorithms."""

from . import add, dropout, fill, matrix_mul, next_rng_state, reduce_sum, relayout, softmax, type_cvt
