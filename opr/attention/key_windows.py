"""The three forms of `key_windows`: by position, by sequence and position, and by packed token."""

from ..core.rules import Layouts
from .sequences import Sequences, Storage

BY_SEQUENCE, BY_TOKEN = "key_windows by sequence", "key_windows by token"
WINDOW_FORMS = BY_SEQUENCE, BY_TOKEN
"""The names by which `Takes` accepts `key_windows` as `[2, batch, queries]` and as `[2, tokens]`."""


def spans_all_tokens(layouts: Layouts, queries: Sequences) -> bool:
    """Whether it is [2, tokens], over several packed sequences."""
    return (
        "key_windows" in layouts
        and queries.storage is Storage.PACKED
        and queries.batch > 1
        and layouts["key_windows"].shape == (2, queries.rows)
    )


def has_windows_by_token(layouts: Layouts, queries: Sequences, max_seqlen_q: int | None) -> bool:
    """Whether `key_windows` is indexed by the rows of a packed `q`, and not by position within a sequence.

    That holds if it is `[2, tokens]` over several packed sequences, unless `max_seqlen_q` says that one sequence may
    have all the tokens.
    """
    return spans_all_tokens(layouts, queries) and (max_seqlen_q is None or max_seqlen_q < queries.rows)


def window_forms(layouts: Layouts, by_token: bool) -> tuple[str, ...]:
    if by_token:
        return (BY_TOKEN,)
    return (BY_SEQUENCE,) if "key_windows" in layouts and layouts["key_windows"].ndim == 3 else ()
