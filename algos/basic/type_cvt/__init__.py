"""Algorithms of TypeCvt."""

from . import naive, strided
