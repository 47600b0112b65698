"""Algorithms of DecodeAttn."""

from . import cudnn, latent, naive, proxy, split_kv, wgmma
