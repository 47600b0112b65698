"""Algorithms of MultiHeadAttnForward."""

from . import cudnn, fused, naive, proxy
