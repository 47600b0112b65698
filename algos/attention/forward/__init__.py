"""Algorithms of FusedAttnForward."""

from . import cudnn, mma, naive, proxy, split_kv, step, wgmma
