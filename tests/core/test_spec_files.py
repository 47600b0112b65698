import numpy as np
import pytest

import oprkit as ok
from oprkit.testing import CheckError, SpecError, load_specs
from oprkit.testing.run_case import check_availability, check_refusal

pytest_plugins = ["pytester"]

HEADER = "version: 1\nSoftmax:\n  cases:\n"


@pytest.fixture
def load(tmp_path):
    def load_text(cases, header=HEADER, encoding="utf-8", newline="\n"):
        (tmp_path / "my.yaml").write_text(f"{header}    {cases}\n", encoding=encoding, newline=newline)
        return load_specs(tmp_path / "my.yaml")

    return load_text


def test_a_sweep_expands_into_named_cases(load):
    cases = load('rows: {sweep: {T: [float16, float32], N A: [[3, 0], [5, 1]]}, param: {axis: A}, src: "T[2,N]"}')
    assert [case.name for case in cases] == [
        "rows-float16-3-0",
        "rows-float16-5-1",
        "rows-float32-3-0",
        "rows-float32-5-1",
    ]
    assert (cases[3].param, cases[3].layouts()) == ({"axis": 1}, {"src": ok.TensorLayout((2, 5), ok.float32)})


def test_modifiers_set_layout_and_contents(load):
    (case,) = load('a: {src: "float32[40,50] order(1,0) alignment(8) uniform(2,3) hide(0.25)"}')
    src = case.arguments()["src"]
    values = src.numpy()
    assert (src.strides, src.ptr % 16) == ((1, 40), 8)
    assert 0.2 < np.isinf(values).mean() < 0.3
    assert ((values >= 2) & (values <= 3) | np.isinf(values)).all()
    np.testing.assert_array_equal(case.arguments()["src"].numpy(), values)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_as_people_save_them_read_like_clean_ones(load, encoding, newline):
    text = 'é: {src: "float16[2]", tolerance: 1e-3}'
    assert load(text, encoding=encoding, newline=newline) == load(text.replace("1e-3", "0.001"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('a: {scr: "float32[2]"}', "case a: unknown key 'scr'; did you mean 'src'"),
        ('a: {src: "flaot32[2]"}', "case a: src: unknown dtype 'flaot32'; did you mean 'float32'"),
        ('a: {src: "float32[2,N]"}', "case a: src: .*'N'"),
        ('a: {src: "float32[2] nromal(0,1)"}', "did you mean 'normal'"),
        ('a: {src: "float32[2] uniform(1)"}', "case a: src: .*uniform"),
        ('a: {src: "float32[3] values(1,2)"}', "case a: src: 2 values do not fill"),
        ('a: {src: "float32[2] uniform(0,inf)"}', "case a: src: uniform .*must be finite"),
        ('a: {src: "float32[2] normal(nan,1)"}', "case a: src: normal .*must be finite"),
        ('a: {src: "float32[2] normal(0,-1)"}', "case a: src: normal has"),
        ('a: {src: "int32[2] integers(0,1e30)"}', "case a: src: integers has"),
        ('a: {src: "float32[2] hide(2)"}', "from 0 to 1"),
        ('a: {src: "int32[2] hide(0.5)"}', "int32 cannot hold"),
        ('a: {src: "uint8[2] values(1,256)"}', "gives 256; uint8 holds 0 to 255"),
        ('a: {src: "int32[2] constant(nan)"}', "gives nan"),
        ('a: {src: "float32[1e10,1e10]"}', "limit of 2"),
        ('a: {src: "float32[2]", tolerance: .nan}', "tolerance is nan"),
        ('a: {src: "float32[2]", unavailable: {naive: 1}}', "unavailable: expected a str"),
        ('a: {src: "float32[2]", param: {1: 2}, refused: x}', "param: expected a str"),
        ("a: {src: !!bool x}", "not a valid bool"),
        ("a: &a {param: *a}", "a: param: an alias refers to something that contains it"),
        ("a: {src: 3}", "src: expected a str"),
        ('a: {src: "float32[2]", param: {axes: 1}}', "param: unknown param 'axes'; did you mean 'axis'"),
        ('a: {src: "float32[2]", available: [warp_row]}', "did you mean 'warp_rows'"),
        ("a: {sweep: {N: 3}}", "sweep: N needs a list"),
        ("a: {sweep: {A B: [[1, 2], [3]]}}", "2-value rows"),
        (f"a: {{sweep: {{{', '.join(f'{n}: [1,2,3,4,5,6,7,8,9]' for n in 'ABCDEFGHIJ')}}}}}", "over the limit"),
        ("a: {sweep: {N: [[1, 2]]}}", "sweep: N takes single values"),
        ("a:", "case a: expected a mapping of names to values, not nothing"),
        ("a: {src: float32}", "case a: src: an input needs a shape"),
        ('a:\xa0{src: "float32[2]"}', "(?s:.*)no-break space"),
        ('a: {src: "float32[2] hide"}', "case a: src: hide takes one number"),
        ("2024-13-45: {}", "month"),
        ("a: {}\n    a: {}", "'a' is repeated"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, words):
    with pytest.raises(SpecError, match=rf"my\.yaml: .*{words}"):
        load(text)


def doubling(first, next_of):
    steps = "".join(f"  - &a{level + 1} {next_of.replace('X', f'*a{level}')}\n" for level in range(60))
    return f"templates:\n  - &a0 {first}\n{steps}{HEADER}"


@pytest.mark.parametrize(
    "header", [doubling("[x]", "[X, X]"), doubling("{x: 1}", "{<<: [X, X]}")], ids=["lists", "merges"]
)
@pytest.mark.parametrize(
    "body", ["{param: {axis: *a60}}", "{available: [*a60]}", "{sweep: {N: *a60}}", "{<<: *a60}", "{? *a60 : 1}", "*a60"]
)
def test_aliases_that_stand_for_too_much_are_refused_wherever_they_are_used(load, header, body):
    with pytest.raises(SpecError, match=r"my\.yaml: Softmax: cases: a: .*limit of"):
        load(f"a: {body}", header=header)
    assert len(load('a: {src: "float32[2]"}', header=header)) == 1


def test_sweeps_that_stand_for_too_much_are_refused(load):
    hundred = list(range(100))
    with pytest.raises(SpecError, match="case f: with it the file is over the limit of 50000 cases"):
        load("\n    ".join(f"{name}: {{sweep: {{A: {hundred}, B: {hundred}}}}}" for name in "abcdef"))
    with pytest.raises(SpecError, match=r"case a: .*30,000,000 characters"):
        load(f"a: {{sweep: {{A: [{'x' * 9999}]}}, src: {'A ' * 9999}}}")


def test_an_endless_file_is_refused():
    with pytest.raises(SpecError, match="limit of 16 MiB"):
        load_specs("/dev/zero")


def test_another_format_version_is_refused(load):
    with pytest.raises(SpecError, match="version is 2; this oprkit reads version 1"):
        load("a: {}", header=HEADER.replace("1", "2"))


@pytest.mark.parametrize(
    ("header", "words"), [("# nothing", "it is empty"), ("Softmax:\n  cases:\n", "version is missing")]
)
def test_a_file_without_a_version_is_told_so(load, header, words):
    with pytest.raises(SpecError, match=words):
        load("", header=header)


def test_a_backward_operator_takes_over_the_forward_cases(load):
    text = "    ".join(f'{name}: {{src: "float32[2]"}}\n' for name in "abc") + "SoftmaxBackward:\n  forward_cases: "
    *_, first, second = load(text + "{except: [a], gpu_only: [c]}")
    assert (str(first), first.devices, second.devices) == ("SoftmaxBackward-b", ("cpu", "cuda"), ("cuda",))
    with pytest.raises(SpecError, match="forward_cases: unknown case 'z'"):
        load(text + "{except: [z]}")


def test_a_case_may_leave_out_the_cpu(load):
    cases = load('a: {src: "float32[2]", sweep: {G: [true, false]}, gpu_only: G}')
    assert [case.devices for case in cases] == [("cuda",), ("cpu", "cuda")]


def test_wrong_expectations_fail(load, cpu_handle):
    (runs, wrong_words, declines, shape) = load(
        'runs: {src: "float32[2]", refused: anything}\n'
        '    wrong-words: {src: "int32[2]", refused: shape}\n'
        '    declines: {src: "float32[2]", unavailable: {naive: too slow}}\n'
        '    shape: {src: "float32[2]", dst: "float32[3]"}'
    )
    with pytest.raises(CheckError, match="but it ran"):
        check_refusal(cpu_handle, runs)
    with pytest.raises(CheckError, match="but the error is"):
        check_refusal(cpu_handle, wrong_words)
    with pytest.raises(CheckError, match="should decline it"):
        check_availability(cpu_handle, declines, "naive")
    with pytest.raises(ok.ArgumentError, match=r"shape must be \[2\]"):
        check_availability(cpu_handle, shape, "naive")


def test_a_users_file_becomes_tests_and_require_gpu_fails_skips(pytester):
    pytester.makefile(".yaml", my=f'{HEADER}    a: {{sweep: {{N: [1, 2]}}, src: "float32[N]"}}')
    pytester.makepyfile(
        "import pytest, oprkit.testing\n"
        "test_mine = oprkit.testing.generate_tests('my.yaml')\n"
        "def test_cpu_skips(): pytest.skip('no such device')"
    )
    options = ("-p", "oprkit.testing.pytest_plugin", "-k", "cpu")
    pytester.runpytest_subprocess(*options).assert_outcomes(passed=2, skipped=1)
    pytester.runpytest_subprocess(*options, "--require-gpu").assert_outcomes(passed=2, failed=1)
