"""Algorithms of FusedAttnForward."""

from . import cudnn, latent, latent_mma, mma, naive, padded, proxy, simt, split_kv, step, wgmma
