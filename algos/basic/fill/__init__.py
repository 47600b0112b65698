"""Algorithms of Fill."""

from . import naive, strided
