"""Algorithms of DecodeAttn."""

from . import cudnn, naive, proxy, split_kv, wgmma
