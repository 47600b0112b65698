"""An operator defined from public parts only, as a plugin would, for tests of the framework."""

import oprkit as ok


def define(name):
    """A new operator that copies `src` to `dst`."""

    def deduce(cls, param, layouts, output_dtypes):
        return {"dst": ok.TensorLayout(layouts["src"].shape, layouts["src"].dtype)}

    members = {"inputs": ("src",), "outputs": ("dst",), "deduce": classmethod(deduce)}
    return ok.register_operator(type(name, (ok.Operator,), members))


def copy(handle, src, dst):
    handle.create_operator("Relayout").exec(src, dst)


def add_algorithm(operator, name, run=None, *, priority=0, workspace=0, declines=None, **members):
    """`run(handle, src, dst, bundle)` does the work; by default it copies. `members` go into the class."""

    def prepare(self, args, config):
        action = run or (lambda handle, src, dst, bundle: copy(handle, src, dst))
        return lambda tensors, bundle: lambda stream: action(args.handle, *tensors.values(), bundle)

    members |= {
        "name": name,
        "is_available": lambda self, args: ok.Unavailable(declines) if declines else True,
        "get_workspace_bundle": lambda self, args: ok.WorkspaceBundle(None, [workspace]),
        "prepare": prepare,
    }
    ok.register_algorithm(operator, device=("cpu", "cuda"), priority=priority)(type(name, (ok.Algorithm,), members))
