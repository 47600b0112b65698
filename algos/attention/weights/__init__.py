"""Algorithms of AttnWeights."""

from . import mma, naive, proxy
