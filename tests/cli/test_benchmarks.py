"""The benchmarks give each peer its best form."""

from pathlib import Path

import torch


def test_torchs_module_is_timed_in_evaluation(cuda_handle, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import layer
    from lineup import cases_of

    call, modes = layer.workload(**cases_of("layer")["small"]).peers["module"]()[0], []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: modes.append(module.training)):
        call()
    assert modes == [False]
