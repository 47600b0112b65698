"""Time oprkit beside its peers on the cases of suite.yaml: python benchmarks/run.py prefill [CASE ...]"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import layer
import prefill
import torch
import yaml
from timing import Replay, Workload, alternate

import oprkit as ok

GROUPS = {"prefill": prefill.workload, "layer": layer.workload}
# bfloat16 attention is off by about 0.003 in a typical row.
MAX_ROW_ERROR = 0.02


def measure(case: str, workload: Workload, algorithms: list[str] | None, peers: list[str]) -> dict[str, float]:
    """Microseconds for each contender, after its output has been checked."""
    contenders = {f"oprkit.{name}": make for name, make in workload.ours.items() if name in (algorithms or [name])}
    contenders |= {name: make for name, make in workload.peers.items() if name in peers}
    replays = {}
    for name, make in contenders.items():
        calls = make()
        error = workload.error(calls[0]())
        if error > MAX_ROW_ERROR:
            raise SystemExit(f"{name} is wrong on {case}: a row is off by {error:.3g}")
        replays[name] = Replay(calls)
    return alternate(replays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("cases", nargs="*", help="default: all of the group")
    parser.add_argument("--algorithms", nargs="+", help="oprkit's; default: all that are available")
    all_peers = ["cudnn", "fa2", "module", "composed", "flashinfer-fa3"]
    parser.add_argument("--peers", nargs="+", choices=all_peers, default=all_peers[:-1], help="default: %(default)s")
    options = parser.parse_args()
    suite = yaml.safe_load(Path(__file__).with_name("suite.yaml").read_text())[options.group]
    if unknown := set(options.cases) - suite.keys():
        parser.error(f"unknown cases {sorted(unknown)}; {options.group} has {', '.join(suite)}")

    handle = ok.create_handle("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(f"{'case':20}{'contender':16}{'µs':>9}{'TFLOP/s':>9}   peer's time over ours")
    ratios = defaultdict(list)
    with torch.cuda.stream(torch.cuda.Stream()):
        for case in options.cases or suite:
            workload = GROUPS[options.group](handle, **suite[case])
            times = measure(case, workload, options.algorithms, options.peers)
            for name, time in times.items():
                against = {peer: times[peer] / time for peer in workload.peers if peer in times and "." in name}
                for peer, ratio in against.items():
                    ratios[name, peer].append(ratio)
                notes = "  ".join(f"{peer} {ratio:.2f}" for peer, ratio in against.items())
                print(f"{case:20}{name:16}{time:9.1f}{workload.flops / time / 1e6:9.0f}   {notes}", flush=True)
    handle.synchronize()
    for (name, peer), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{name} against {peer}: geometric mean {mean:.2f}, worst {min(values):.2f}, {len(values)} cases")


if __name__ == "__main__":
    main()
