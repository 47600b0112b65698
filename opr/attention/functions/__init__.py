"""Score and mask functions: Python is traced to a graph, which with the tables' dtypes becomes a typed program."""

from .function import MAX_NUMBERS, MAX_OPERATIONS, MAX_TABLES, Function
from .program import MAX_TABLE_AXES, Program
from .recorder import Recorder, Value, origin_of, untraceable, users_line
from .steps import Kind, Step
from .tracing import trace_mask, trace_score

__all__ = [
    "MAX_NUMBERS",
    "MAX_OPERATIONS",
    "MAX_TABLES",
    "MAX_TABLE_AXES",
    "Function",
    "Kind",
    "Program",
    "Recorder",
    "Step",
    "Value",
    "origin_of",
    "trace_mask",
    "trace_score",
    "untraceable",
    "users_line",
]
