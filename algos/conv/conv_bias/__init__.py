"""Algorithms of ConvBiasForward."""

from . import cudnn, depthwise, fallback, mma, naive, simt, sliding, wgmma
