"""The pipelined kernels under compute-sanitizer, which runs this file as a program."""

import re
import subprocess
import sys

import pytest

import oprkit as ok
from oprkit.opr.core.tuning.samples import keep_views
from oprkit.testing import load_specs
from oprkit.testing.run_case import check_availability

SHARDS = 8
# racecheck reports hazards inside the cuBLASLt kernels that `proxy` calls, and they fault if it is told to skip them.
LEFT_OUT = {"memcheck": {"cudnn"}, "racecheck": {"cudnn", "proxy"}}
ALGORITHMS = {
    ok.FusedAttnForward: "wgmma",
    ok.FusedAttnBackward: "wgmma",
    ok.DecodeAttn: "split_kv",
    ok.MatrixMul: "wgmma",
    ok.ConvBiasForward: "wgmma",
}
SERVING_INPUTS = {"k_scale", "v_scale", "draft_mask", "shared_prefix", "positions", "slots", "key_slots", "out_a"}


def sampled_cases():
    """All with so many tiles that a block reuses its buffers, and a fifth of the others."""
    cases = [case for case in load_specs() if case.operator in ALGORITHMS and not case.refused]
    return [case for case in cases if "many" in str(case)] + [case for case in cases if "many" not in str(case)][::5]


def serving_cases():
    """For each operator, the first with each combination of the serving step's inputs, their ranks, and q's dtype."""
    firsts = {}
    for case in load_specs():
        ranks = {(name, spec.layout.ndim) for name, spec in case.tensors.items() if spec and name in SERVING_INPUTS}
        q = case.tensors.get("q")
        if (ranks or "freed" in case.name) and not case.refused:
            firsts.setdefault((case.operator, frozenset(ranks), bool(q and q.dtype.is_quantized)), case)
    return list(firsts.values())


def latent_cases():
    wanted = r"Forward-latent-(2-128|1-16|long-8|many|pages-bfloat16-1-|step|8-bit-bfloat16|wide-heads-float16)"
    wanted += r"|Forward-slots-latent-128|DecodeAttn-latent-append|odd-heads-bfloat16-36"
    wanted += r"|FusedAttn\w+-(float32-heads-(4|512)|wide-heads-bfloat16-576|wide-dropout|function-wide)"
    wanted += r"|dbias-everything.*512"
    return [case for case in load_specs() if re.search(wanted, str(case))]


def quantised_cases():
    wanted = r"ConvBias\w+-(sliding|zero-point-(borders|groups|stem)|odd-outputs-255|halves-few)"
    wanted += r"|Pooling\w+-(planar|global|large-windows-q)|TypeCvt-requantise|Add-quantised"
    return [case for case in load_specs() if re.search(wanted, str(case))]


def run_each_config(handle, case, algorithm):
    operator = handle.create_operator(case.operator, **case.param)
    given = case.arguments()
    tensors = {name: x for name, x in given.items() if isinstance(x, ok.Tensor)}
    copies = {name: handle.tensor(x) for name, x in tensors.items()}
    arguments = given | keep_views(case.operator, tensors, copies)
    operator.execution_policy = algorithm
    for config in operator.plan(**arguments).all_configs:
        print(case, algorithm, config, flush=True)
        operator.execution_policy = ok.ExecutionPolicy(algorithm, config=config)
        operator(**arguments)
        handle.synchronize()


def test_the_sample_meets_every_input_of_the_serving_step():
    met = {(case.operator, name) for case in serving_cases() for name, spec in case.tensors.items() if spec}
    for operator in (ok.FusedAttnForward, ok.DecodeAttn, ok.KVCacheAppend, ok.MergeAttn):
        assert {(operator, name) for name in SERVING_INPUTS & {*operator.inputs, *operator.keyword_inputs}} <= met


@pytest.mark.sanitizer
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("tool", LEFT_OUT)
def test_the_sanitizer_finds_nothing(cuda_handle, tmp_path, tool, shard):
    program = [sys.executable, __file__, tool, str(shard)]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *program]
    report = tmp_path / f"{tool}-{shard}.txt"  # a file, so that it outlives a hang
    with report.open("w") as output:
        status = subprocess.call(command, stdout=output, stderr=output)
    assert status == 0, report.read_text()


def main(tool, shard):
    import cupy

    cupy.cuda.set_allocator(None)  # the pool's large blocks would hide an overrun
    handle = ok.create_handle("cuda")
    for case in sampled_cases()[shard::SHARDS]:
        if check_availability(handle, case, ALGORITHMS[case.operator]):
            run_each_config(handle, case, ALGORITHMS[case.operator])
        if case.operator in (ok.ConvBiasForward, ok.FusedAttnBackward) and check_availability(handle, case, "mma"):
            run_each_config(handle, case, "mma")
    for case in (serving_cases() + latent_cases() + quantised_cases())[shard::SHARDS]:
        operator = handle.create_operator(case.operator, **case.param)
        for info in operator.get_all_algorithms_info(**case.layouts()):
            if info.name not in LEFT_OUT[tool]:
                run_each_config(handle, case, info.name)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
