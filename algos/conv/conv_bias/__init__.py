"""Algorithms of ConvBiasForward."""

from . import cudnn, depthwise, fallback, naive, simt, wgmma
