"""The vocabulary of a graph. Operations have NumPy's names, where it has them.

A node is a name and some integers, and the last node is the result:

    (argument,) or (literal,)
    ("int" | "long" | "float", slot)      one of the function's numbers; a long does not fit an int32
    ("load", table, *indices)             an element of a table
    ("length", table, axis)
    (operation, *operands)

Operands and indices are the positions of earlier nodes.
"""

from typing import Any

Node = tuple[Any, ...]
Graph = tuple[Node, ...]

POSITIONS = ("batch", "head", "query", "key")
ARGUMENTS = ("score", *POSITIONS)
LITERALS = {"false": False, "true": True}
NUMBERS = ("int", "long", "float")

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
REAL_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf",
                  "sin", "cos", "arctan")  # fmt: skip
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
SHIFTS = ("left_shift", "right_shift")
EXTREMES = ("minimum", "maximum", "clamp_min", "clamp_max")
"""At a tie, the first two share the gradient, and a clamp gives it to its first operand."""
CASTS = ("to_bool", "to_int32", "to_int64", "to_float32")

OPERAND_COUNTS = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"), 2),
    **dict.fromkeys((*COMPARISONS, *BITWISE, *SHIFTS, *EXTREMES), 2),
    **dict.fromkeys(("negative", "absolute", "sign", "invert", *ROUNDINGS, *REAL_FUNCTIONS, *CASTS), 1),
    "where": 3,
}


def operands_of(node: Node) -> tuple[int, ...]:
    if node[0] == "load":
        return node[2:]
    return node[1:] if node[0] in OPERAND_COUNTS else ()
