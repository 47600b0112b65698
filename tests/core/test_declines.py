"""A declined case is a skip, and an algorithm that declines every case fails."""

import json
import sys

import pytest

from oprkit.algos.basic.softmax.naive import NaiveSoftmax
from oprkit.handle.registry import is_built_in, registry
from oprkit.testing import load_specs

pytest_plugins = ["pytester"]

SPECS = """version: 1
Softmax:
  cases:
    rows: {sweep: {N: [0, 3, 40]}, src: "float32[N]"}
"""
PLUGIN = f"""
import oprkit as ok
from {NaiveSoftmax.__module__} import NaiveSoftmax

def add(name, **members):
    ok.register_algorithm("Softmax", device="cpu")(type(name, (NaiveSoftmax,), {{"name": name, **members}}))

def taking(rule):
    return lambda self, args: rule(args.layouts["src"]) or ok.Unavailable("not this one")

add("never", is_available=taking(lambda src: False))
add("short", is_available=taking(lambda src: src.size < 9))
add("halves", is_available=taking(lambda src: src.dtype == ok.float16))
add("absent", is_supported=lambda self, handle: ok.Unavailable("no such library"))
"""


@pytest.fixture
def project(pytester):
    pytester.makefile(".yaml", my=SPECS)
    pytester.makepyfile(mine=PLUGIN)
    return pytester


@pytest.mark.parametrize(
    ("algorithms", "options", "outcomes"),
    [
        (["never", "halves"], ["-n", "1"], {"passed": 2, "failed": 4}),
        (["short"], ["--require-gpu", "-n", "1", "-k", "40"], {"skipped": 1}),
        (["absent"], ["--require-gpu"], {"failed": 3}),
        (None, ["-k", "never or halves"], {"passed": 2, "failed": 2, "skipped": 2}),
    ],
    ids=["named", "declined-is-allowed", "unsupported-is-not", "unnamed"],
)
def test_in_generated_tests(project, algorithms, options, outcomes):
    project.makepyfile(f"import mine, oprkit.testing\ntest = oprkit.testing.generate_tests('my.yaml', {algorithms})")
    project.runpytest_subprocess("-p", "oprkit.testing.pytest_plugin", *options).assert_outcomes(**outcomes)


@pytest.mark.parametrize(
    ("options", "failures"),
    [([], ["never"]), (["--algorithm", "halves", "--algorithm", "short"], ["halves"]), (["--match", "40"], ["never"])],
)
def test_in_oprkit_check(project, options, failures):
    command = ("-c", "import mine, oprkit.cli; oprkit.cli.app()", "check", "my.yaml", "--device", "cpu", "--json")
    result = project.run(sys.executable, *command, *options)
    checks = json.loads(result.stdout.str())["checks"]
    assert (result.ret, [each["algorithm"] for each in checks if each["status"] == "failed"]) == (1, failures)
    assert {each["reason"] for each in checks if each["status"] == "declined"} >= {"short: not this one"}


def test_the_built_in_cases_name_every_own_algorithm_as_available():
    cases = load_specs()
    named = {(case.operator, name) for case in cases for name in case.available}
    unnamed = {
        (operator.name, each.name)
        for operator in {case.operator for case in cases}
        for kind in ("cpu", "cuda")
        for each in registry.algorithms(operator, kind)
        if is_built_in(each) and each.name != "naive" and (operator, each.name) not in named
    }
    # These depend on the frontend's version, and test_backward_pitfalls.py holds them to a problem.
    assert unnamed == {("FusedAttnBackward", "cudnn"), ("MultiHeadAttnBackward", "cudnn")}
