"""Algorithms of MultiHeadAttnBackward."""

from . import cudnn, fused, naive, proxy
