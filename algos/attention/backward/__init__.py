"""Algorithms of FusedAttnBackward."""

from . import cudnn, mma, naive, proxy, wgmma
