"""Algorithms of ConvBiasForward."""

from . import fallback, naive
