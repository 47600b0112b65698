"""Algorithms of FusedAttnBackward."""

from . import cudnn, mma, naive, padded, proxy, wgmma
