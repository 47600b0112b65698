"""The score and mask functions that a spec file or a command line can name. A file holds no code of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..handle.errors import UnknownNameError, unknown_name
from ..opr.attention.functions import trace_mask, trace_score


def distance(score: Any, b: Any, h: Any, i: Any, j: Any, slopes: Any) -> Any:
    return score - slopes[h] * abs(i - j)


def capped_relative(score: Any, b: Any, h: Any, i: Any, j: Any, gains: Any, relative: Any) -> Any:
    return 4 * np.tanh(score * gains[b, h] / 4) + relative[h, np.clip(i - j, -40, 40)]


def documents(b: Any, h: Any, i: Any, j: Any, sizes: Any) -> Any:
    return i // sizes[b] == j // sizes[b]


def prefix(b: Any, h: Any, i: Any, j: Any, prefixes: Any) -> Any:
    return (j <= i) | (j < prefixes[h])


def stripes(b: Any, h: Any, i: Any, j: Any) -> Any:
    """Some queries see no key."""
    return ((i - j) % 400 < 270) & (i % 50 != 7)


NAMED_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "score_mod": {each.__name__: each for each in (distance, capped_relative)},
    "mask_mod": {each.__name__: each for each in (documents, prefix, stripes)},
}


def with_named_functions(fields: Mapping[str, object]) -> dict[str, object]:
    """A Param's fields, with each function in place of its name."""
    found = dict(fields)
    for field, trace in (("score_mod", trace_score), ("mask_mod", trace_mask)):
        if isinstance(name := fields.get(field), str):
            if name not in NAMED_FUNCTIONS[field]:
                raise UnknownNameError(unknown_name(field, name, NAMED_FUNCTIONS[field]))
            found[field] = trace(NAMED_FUNCTIONS[field][name])
    return found
