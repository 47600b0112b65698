"""The results, as a table and as lines of JSON, each written when it is known."""

import json
import statistics
from argparse import Namespace
from collections import defaultdict
from typing import Any

from lineup import GROUPS, PEERS

# A slower mode of another peer. It is shown because oprkit's gradients are deterministic too.
_UNRANKED = "fa3-deterministic"
_WORST_LISTED = 5


def _marked(name: str) -> str:
    return f"{name}*" if name == _UNRANKED else name


class Report:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._ratios: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        self._width = max(map(len, options.cases)) + 2
        self.failures: list[tuple[str, str]] = []

    def machine(self, description: str) -> None:
        print(description)
        if target := self._options.pose_as:
            print(f"oprkit is POSING as {target}: its PTX and shared-memory limit, on this GPU's SMs and L2,")
            print("and without cuDNN or cuBLASLt. The peers run as usual. These are not the times of a real such GPU.")
        if self._options.apart:
            print("Each time includes a tiny kernel before the call.")
        unit = GROUPS[self._options.group][1]
        print(f"{'case':{self._width}}{'contender':28}{'µs':>9}{unit:>9}   the other's time over ours", flush=True)
        self._write(machine=description)

    def timed(self, case: str, name: str, microseconds: float, rate: float, ratios: dict[str, float]) -> None:
        notes = "  ".join(f"{_marked(rival)} {ratio:.3f}" for rival, ratio in ratios.items())
        if of_peers := [ratio for rival, ratio in ratios.items() if rival in PEERS and rival != _UNRANKED]:
            ratios = ratios | {"the best peer": min(of_peers)}
        for rival, ratio in ratios.items():
            self._ratios[name, rival][case] = ratio
        print(f"{case:{self._width}}{_marked(name):28}{microseconds:9.1f}{rate:9.3g}   {notes}", flush=True)
        self._write(case=case, contender=name, microseconds=microseconds, rate=rate, ratios=ratios)

    def failed(self, case: str, name: str, reason: str) -> None:
        self.failures.append((case, name))
        print(f"{case:{self._width}}{name:28}FAILED: {' '.join(reason.split())[:300]}", flush=True)
        self._write(case=case, contender=name, failure=reason)

    def summarise(self) -> None:
        for (name, rival), by_case in self._ratios.items():
            values = by_case.values()
            mean, worst = statistics.geometric_mean(values), min(values)
            print(f"{name} against {_marked(rival)}: geometric mean {mean:.3f}, worst {worst:.3f}, {len(values)} cases")
            if self._options.random:
                for case in sorted(by_case, key=by_case.__getitem__)[:_WORST_LISTED]:
                    print(f"    {case:{self._width}}{by_case[case]:.3f}")
            self._write(contender=name, against=rival, geometric_mean=mean, worst=worst, cases=len(values))
        if any(rival == _UNRANKED for _, rival in self._ratios):
            print("* A slower mode that repeats its bits, as oprkit does. It never counts as the best peer.")
        if self.failures:
            print(f"Failed, and left out of the means: {', '.join(f'{name}:{case}' for case, name in self.failures)}")

    def _write(self, **fields: Any) -> None:
        if self._options.json:
            run = {name: getattr(self._options, name) for name in ("group", "apart", "pose_as")}
            with self._options.json.open("a") as file:
                print(json.dumps(run | fields), file=file)
