"""A guard on where two inputs of compiled code lie, which Dynamo does not make by itself.

If inputs share memory and one is written, torch compiles for one buffer that has them at the traced offsets. Later
inputs that lie elsewhere would be read and written at those offsets, of that buffer. No op can tell, as it is handed
the remade views.
"""

from typing import Any

from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard


def _input_under(variable: Any) -> Any:
    """The graph's input that a tensor is a view of. A view op has its tensor first."""
    node = variable.as_proxy().node
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.meta.get("grapharg")


def _install(context: Any) -> None:
    first, second = inputs = [_input_under(context.get_local(name)) for name in ("first", "second")]
    if first is second or first is None or second is None:
        return
    offsets = [each.example.storage_offset() for each in inputs]

    def add(builder: Any, _: Any) -> None:
        a, b = (builder.arg_ref(each.source.make_guard(add)) for each in inputs)
        code = [
            f"{a}.untyped_storage() is {b}.untyped_storage()",
            f"[{a}.storage_offset(), {b}.storage_offset()] == {offsets}",
        ]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    install_guard(second.source.make_guard(add))


def guard_aliasing(first: Tensor, second: Tensor) -> None:
    """If two views of one memory come from two inputs, a call in which those lie otherwise is traced anew."""
    comptime(_install)
