"""Each of the Checker's checks fires on an algorithm broken for it."""

import itertools

import numpy as np
import pytest
from toy_operator import add_algorithm, copy, define

import oprkit as ok
from oprkit.testing import Checker, CheckError

Copy = define("CheckedCopy")
SRC = np.linspace(1, 2, 24, dtype=np.float32).reshape(4, 6)
calls = itertools.count()


def poke(handle, address, value=1.0):
    target = ok.Tensor.from_pointer(address, ok.TensorLayout((1,), ok.float32), handle.device)
    handle.create_operator("Fill", value=value).exec(target)


def then(mischief):
    def run(handle, src, dst, bundle):
        copy(handle, src, dst)
        mischief(handle, src, dst, bundle)

    return run


def copy_from(address):
    def mischief(handle, src, dst, bundle):
        stray = ok.Tensor.from_pointer(address(src, bundle), ok.TensorLayout((1,), ok.float32), handle.device)
        copy(handle, stray, dst[0, :1])

    return then(mischief)


BROKEN = {
    "wrong_value": (then(lambda h, src, dst, b: poke(h, dst[2, 3].ptr, SRC[2, 3] * 1.0001)), r"dst\[2, 3\] is 1.65"),
    "skips_a_row": (lambda h, src, dst, b: copy(h, src[:3], dst[:3]), r"dst\[3, 0\] was never written"),
    "writes_after": (then(lambda h, src, dst, b: poke(h, dst.ptr + dst.layout.nbytes)), "outside dst, at byte 120"),
    "writes_before": (then(lambda h, src, dst, b: poke(h, dst.ptr - 4)), "outside dst, at byte -4"),
    "writes_a_gap": (then(lambda h, src, dst, b: poke(h, dst.ptr + 24)), "outside dst, at byte 24"),
    "changes_input": (then(lambda h, src, dst, b: poke(h, src.ptr, 9)), "changed its input src"),
    "understates_workspace": (then(lambda h, src, dst, b: poke(h, b.get(0) + 1024)), "outside workspace"),
    "reads_workspace": (copy_from(lambda src, b: b.get(0)), r"dst\[0, 0\]"),
    "reads_past_input": (copy_from(lambda src, b: src.ptr + src.layout.nbytes), r"dst\[0, 0\]"),
    "varies": (then(lambda h, src, dst, b: poke(h, dst.ptr, 1 + next(calls) % 2 * 1e-6)), "claims REPRODUCIBLE"),
}

add_algorithm(Copy, "naive")
add_algorithm(Copy, "sound", then(lambda h, src, dst, b: poke(h, b.get(0) + 508)), workspace=512)
for name, (run, _) in BROKEN.items():
    add_algorithm(Copy, name, run, workspace=512, attribute=ok.Attribute.REPRODUCIBLE)

WITH_GAPS = ok.TensorLayout((4, 6), ok.float32, (8, 1))


def test_a_sound_algorithm_passes(handle):
    outputs = Checker(handle, Copy).check("sound", src=SRC, dst=WITH_GAPS)
    np.testing.assert_array_equal(outputs["sound"]["dst"], SRC)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_algorithm_is_caught(handle, name):
    with pytest.raises(CheckError, match=f"{name}.*{BROKEN[name][1]}"):
        Checker(handle, Copy).check(name, src=SRC, dst=WITH_GAPS)


def test_an_unwritten_integer_that_equals_the_poison_is_caught(handle):
    with pytest.raises(CheckError, match="never written"):
        Checker(handle, Copy).check("skips_a_row", src=np.full((4, 6), -1, np.int32))


def test_by_default_every_available_algorithm_is_checked(handle):
    with pytest.raises(CheckError, match="wrong_value"):
        Checker(handle, Copy).check(src=SRC)


def test_an_input_updated_in_place_must_equal_naives_exactly(handle):
    operator = define(f"UpdatingCopy{next(calls)}")
    operator.updated_inputs = classmethod(lambda cls, layouts: ("src",))
    for name, value in (("naive", 9), ("right", 9), ("nearly", 9.000001)):
        add_algorithm(operator, name, then(lambda h, src, dst, b, value=value: poke(h, src.ptr, value)))
    add_algorithm(operator, "forgets")
    assert Checker(handle, operator).check("right", src=SRC)["right"]["src"][0, 0] == 9
    for name in ("nearly", "forgets"):
        with pytest.raises(CheckError, match=rf"{name}: src\[0, 0\]"):
            Checker(handle, operator).check(name, src=SRC)
