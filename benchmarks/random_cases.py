"""Seeded shapes like those of real models, for the groups of attention kernels."""

import math
import random
from typing import Any

from rule_functions import RULES

RANDOM_GROUPS = ("prefill", "backward", "decode", "step", "rules", "rules-backward")
_HEADS = (1, 2, 4, 6, 8, 8, 12, 12, 14, 16, 16, 20, 24, 28, 32, 32, 32, 40, 48, 64, 64)
_HEAD_SIZES = (64, 64, 64, 80, 96, 128, 128, 128, 128, 128, 192, 256, 256)
_SERVED_HEADS = ((32, 8), (32, 8), (64, 8), (28, 4), (40, 8), (16, 4), (16, 2), (8, 1), (32, 4), (24, 8))
_PAGE = 16
# A call then takes at most about 10 ms, and its tensors a few GB.
_MOST_OPERATIONS = {"prefill": 4e12, "backward": 1.6e12, "decode": math.inf}
_MOST_VALUES = 2**29


def _log_uniform(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _draw_case(draw: random.Random, group: str) -> dict[str, Any]:
    batch, length, heads = _log_uniform(draw, 1, 256), _log_uniform(draw, 100, 32768), draw.choice(_HEADS)
    if draw.random() < 0.5:
        batch, length = 2 ** round(math.log2(batch)), 2 ** round(math.log2(length))
    kv_heads = draw.choice([heads, *(count for count in range(1, heads + 1) if heads % count == 0)])
    case = {"batch": batch, "len": length, "heads": heads, "kv_heads": kv_heads, "head_size": draw.choice(_HEAD_SIZES)}
    if group == "decode":
        case["len"] = math.ceil(length / _PAGE) * _PAGE
    else:
        case["causal"] = draw.random() < 0.65
    if group != "backward" and batch > 1 and draw.random() < 0.35:
        case["min_len"] = max(length // 16, 16)
    return case


def _fits(case: dict[str, Any], group: str) -> bool:
    values = case["batch"] * case["len"] * case["kv_heads" if group == "decode" else "heads"] * case["head_size"]
    operations = 4 * values * case["len"] / (2 if case.get("causal") else 1)
    return values <= _MOST_VALUES and operations <= _MOST_OPERATIONS[group]


def _name(case: dict[str, Any]) -> str:
    sizes = "{batch}x{len}-h{heads}/{kv_heads}-d{head_size}".format(**case)
    return sizes + "-causal" * case.get("causal", False) + "-ragged" * ("min_len" in case)


def _draw_step(draw: random.Random) -> tuple[str, dict[str, Any]]:
    """Running requests of uneven lengths, with one token or a draft each, and up to four chunks of prompts."""
    heads, kv_heads = draw.choice(_SERVED_HEADS)
    running, longest = _log_uniform(draw, 1, 256), _log_uniform(draw, 512, 32768)
    longest, new = min(longest, _MOST_VALUES // (running * kv_heads * 128)), draw.choice((1, 1, 1, 2, 4, 8))
    requests = [[1, new, _log_uniform(draw, longest // 16, longest)] for _ in range(running)]
    chunks = [_log_uniform(draw, 16, 2048) for _ in range(draw.choice((0, 1, 1, 1, 2, 4)))]
    requests += [[1, chunk, chunk + draw.choice((0, _log_uniform(draw, 16, longest)))] for chunk in chunks]
    name = f"{running}x{new}of{longest}" + "".join(f"+{chunk}" for chunk in chunks) + f"-h{heads}/{kv_heads}"
    return name, {"heads": heads, "kv_heads": kv_heads, "head_size": 128, "requests": requests}


def _draw_rule(draw: random.Random) -> tuple[str, dict[str, Any]]:
    """Any of the functions, on up to 32k tokens in all. Both directions draw the same cases."""
    rule, (heads, kv_heads) = draw.choice(RULES), draw.choice((*_SERVED_HEADS, (12, 12), (16, 16), (24, 24), (32, 32)))
    length = draw.choice((_log_uniform(draw, 512, 16384), 2 ** draw.randint(9, 14)))
    case = {"batch": max(_log_uniform(draw, 8192, 32768) // length, 1), "len": length}
    case |= {"heads": heads, "kv_heads": kv_heads, "head_size": draw.choice((64, 64, 128, 128, 128, 256))}
    return f"{rule}-{_name(case)}", case | {"rule": rule}


def draw_cases(group: str, count: int, seed: int) -> dict[str, dict[str, Any]]:
    """A larger count gives the same cases, and then more."""
    draw, cases = random.Random(f"{group.removesuffix('-backward')} {seed}"), {}
    while len(cases) < count:
        if group == "step":
            cases.update([_draw_step(draw)])
        elif group.startswith("rules"):
            cases.update([_draw_rule(draw)])
        elif _fits(case := _draw_case(draw, group), group):
            cases[_name(case)] = case
    return cases
