"""An algorithm runs only what it declares, so that it never ignores an input, a setting or a dtype."""

import dataclasses
import tomllib
from enum import Enum
from pathlib import Path

import numpy as np
import pytest

import oprkit as ok
from oprkit.handle.registry import is_built_in, registry
from oprkit.testing import OfflineHandle

X = ok.TensorLayout((1, 256, 2, 64), ok.float16)
MASK = ok.TensorLayout((2, 2), ok.bool_)


def reasons(handle, operator="FusedAttn", param=None, **layouts):
    explanation = handle.create_operator(operator, param).explain(**{"q": X, "k": X, "v": X} | layouts)
    return {each.name: each.reason for each in explanation if each.name != "cudnn"}


@pytest.fixture
def with_tile_mask(monkeypatch):
    monkeypatch.setattr(ok.FusedAttnForward, "keyword_inputs", (*ok.FusedAttnForward.keyword_inputs, "tile_mask"))


@pytest.mark.usefixtures("with_tile_mask")
def test_a_new_input_is_declined_until_an_algorithm_declares_it(monkeypatch):
    for handle in (OfflineHandle(), ok.create_handle("cpu")):
        assert set(reasons(handle, tile_mask=MASK).values()) == {"it does not take tile_mask"}
    (mma,) = (each for each in registry.algorithms(ok.FusedAttnForward, "cuda") if each.name == "mma")
    monkeypatch.setattr(type(mma), "takes", ok.Takes(inputs=(..., "tile_mask")))
    found = reasons(OfflineHandle(), tile_mask=MASK, bias=ok.TensorLayout((256, 256), ok.bool_))
    assert (found["mma"], found["wgmma"]) == (None, "it does not take tile_mask")


def test_a_new_field_is_declined_only_when_it_is_set(monkeypatch):
    param = dataclasses.make_dataclass("New", [("top_k", int, 0)], bases=(ok.FusedAttnForward.Param,), frozen=True)
    monkeypatch.setattr(ok.FusedAttnForward, "Param", param)
    assert reasons(OfflineHandle(), param=param(causal=True))["wgmma"] is None
    assert set(reasons(OfflineHandle(), param=param(top_k=3)).values()) == {"it does not take top_k"}


def test_a_new_member_of_an_enum_is_declined(monkeypatch):
    alignment = Enum("Alignment", ["BOTTOM_RIGHT", "TOP_LEFT", "CENTRE"])
    fields = [("alignment", alignment, alignment.BOTTOM_RIGHT)]
    param = dataclasses.make_dataclass("New", fields, bases=(ok.FusedAttnForward.Param,), frozen=True)
    monkeypatch.setattr(ok.FusedAttnForward, "Param", param)
    operator = OfflineHandle().create_operator("FusedAttn", alignment="TOP_LEFT")
    assert operator.get_algorithm_info_heuristic(X, X, X).name == "wgmma"
    assert reasons(OfflineHandle(), param=param(alignment="CENTRE"))["mma"] == "it does not take alignment=CENTRE"


def test_a_new_dtype_is_declined():
    src = ok.TensorLayout((4,), ok.DType("qint16", np.dtype(np.int16), 1.0))
    with pytest.raises(ok.NoAlgorithmError, match=r"src is qint16\(1.0\), which it does not take"):
        ok.create_handle("cpu").create_operator("Relayout").plan(src)


def test_a_declaration_can_take_less_than_the_operator_offers():
    pages, ints = ok.TensorLayout((4, 64, 2, 64), ok.QuantizedS8(1)), ok.TensorLayout((1, 4), ok.int32)
    found = reasons(OfflineHandle(), k=pages, v=pages, page_table=ints, seqlens_k=ok.TensorLayout((1,), ok.int32))
    assert (found["wgmma"], found["mma"]) == ("k is qint8(1.0), which it does not take", None)


def test_the_reference_takes_all_that_its_operator_offers():
    first = tomllib.loads((Path(ok.opr.__file__).parent / "first_release.toml").read_text())
    for operator in filter(is_built_in, registry.operators()):
        takes, offered = registry.algorithms(operator, "cpu")[0].takes, first.get(operator.name, {})
        assert {*operator.inputs, *operator.keyword_inputs} <= {*offered.get("inputs", ()), *takes.inputs}
        params = {*offered.get("params", ()), *takes.params}
        for field in dataclasses.fields(operator.Param):
            is_enum = isinstance(field.type, type) and issubclass(field.type, Enum)
            assert params >= ({f"{field.name}={each.name}" for each in field.type} if is_enum else {field.name})


@pytest.mark.parametrize("inputs", ["bias", ["bias"], (1,)])
def test_a_declaration_is_a_tuple_of_names(inputs):
    with pytest.raises(ok.ArgumentTypeError, match="tuple of names"):
        ok.Takes(inputs=inputs)
