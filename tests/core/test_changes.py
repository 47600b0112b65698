"""A warm call notices a changed setting or a fault in one comparison. These need no GPU."""

import copy
import ctypes
from functools import partial
from types import SimpleNamespace

import pytest
from recording_gpu import RecordingGpu

import oprkit as ok
from oprkit.handle.changes import changes
from oprkit.handle.cuda import faults
from oprkit.opr.core import dispatch, memos

SETTINGS = {
    "workspace_limit_in_bytes": 0,
    "positive_attr": ok.Attribute.REPRODUCIBLE,
    "negative_attr": ok.Attribute.ACCURACY_DEPEND_ON_BATCH,
    "strategy": ok.Strategy.PROFILE,
}


@pytest.fixture
def gpu(monkeypatch, cache):
    return RecordingGpu(monkeypatch)


def warm_call(gpu):
    """One query over a long cache, whose keys are split unless a setting forbids it."""
    rows = {"q": 1, "k": 4096, "v": 4096, "out": 1}
    given = {name: gpu.place(ok.TensorLayout((1, count, 2, 64), ok.float16)) for name, count in rows.items()}
    workspace = gpu.place(ok.TensorLayout((1 << 26,), ok.uint8), offset=-256)
    call = partial(gpu.create_operator("FusedAttn").exec, **given, workspace=workspace)
    call(), call()
    return call


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_a_change_only_with_another_value(cpu_handle, name):
    handle = copy.copy(cpu_handle)
    before = changes.latest
    setattr(handle, name, getattr(handle, name))
    assert changes.latest is before
    setattr(handle, name, SETTINGS[name])
    assert changes.latest is not before


@pytest.mark.parametrize("name", ["workspace_limit_in_bytes", "negative_attr"])
def test_a_setting_reaches_a_warm_call(gpu, name):
    call, usual = warm_call(gpu), getattr(gpu, name)
    before = gpu.recorded(call)
    setattr(gpu, name, SETTINGS[name])
    assert gpu.recorded(call) != before
    setattr(gpu, name, usual)
    assert gpu.recorded(call) == before


def test_only_a_handles_own_changes_empty_its_table(gpu, monkeypatch):
    call, other = warm_call(gpu), ok.create_handle("cpu")
    monkeypatch.setattr(dispatch, "Call", lambda *_: pytest.fail("a call was made in full"))
    other.workspace_limit_in_bytes = 0
    memos.memos_of(other).forget_selections()
    call()
    memos.memos_of(gpu).forget_selections()
    with pytest.raises(pytest.fail.Exception, match="in full"):
        call()


def test_a_fault_record_shows_each_fault_until_it_is_raised(monkeypatch):
    words = (ctypes.c_int32 * (faults._RECORD_BYTES // 4))()
    monkeypatch.setattr(faults, "_records", lambda ordinal: SimpleNamespace(take=lambda: ctypes.addressof(words)))
    record = faults.FaultRecord(0)
    assert 0 < len(faults.messages) < len(words)
    for index, (subject, _) in enumerate(faults.messages):
        for place, word, named in ((0, 1 << index, f"some {subject}"), (1 + index, 8, f"{subject} 7")):
            assert record.read() == record.clean
            words[place] = word
            assert record.read() != record.clean
            with pytest.raises(ok.ArgumentError, match=f"for {named}: [^;]*$"):
                record.raise_faults()
    assert not any(words)
