"""Algorithms of FusedAttnForward."""

from . import cudnn, mma, naive, proxy, wgmma
