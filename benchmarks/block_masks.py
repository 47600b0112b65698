"""The time and the memory that create_block_mask takes: python benchmarks/block_masks.py [TOKENS]"""

import statistics
import sys
import time

import torch
from rule_functions import make_rule

from oprkit.torch import create_block_mask

_RULES = ("causal", "documents", "prefix-lm", "window-1k", "neighbourhood", "dilated", "block-diffusion")
_ROUNDS = 5


def main() -> None:
    tokens = int(sys.argv[1]) if sys.argv[1:] else 128 * 1024
    print(f"{torch.cuda.get_device_name()}, {tokens} tokens")
    print(f"{'mask':18}{'first call, s':>14}{'later, ms':>11}{'peak, MB':>10}")
    for name in _RULES:
        mask_mod, seconds = make_rule(name, 1, tokens, 1).mask_mod, []
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            create_block_mask(mask_mod, 1, None, tokens, tokens, "cuda")
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        peak = (torch.cuda.max_memory_allocated() - before) / 1e6
        print(f"{name:18}{seconds[0]:14.1f}{1e3 * statistics.median(seconds[1:]):11.2f}{peak:10.1f}", flush=True)


if __name__ == "__main__":
    main()
