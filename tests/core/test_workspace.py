import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oprkit as ok


def test_sizes_and_offsets_follow_megdnn():
    bundle = ok.WorkspaceBundle(None, [100, 0, 600])
    assert [bundle.get(index) for index in range(bundle.nr_workspace())] == [0, 512, 512]
    assert (bundle.total_size_in_bytes(), bundle.get_size(2), bundle.ptr()) == (2048, 600, 0)
    assert ok.WorkspaceBundle(None, [0, 0]).total_size_in_bytes() == 0


@given(st.lists(st.integers(0, 2000), max_size=6), st.sampled_from([1, 16, 512]), st.integers(0, 600))
def test_chunks_are_aligned_disjoint_and_inside_a_buffer_at_any_address(sizes, align, skew):
    total = ok.WorkspaceBundle(None, sizes, align).total_size_in_bytes()
    buffer = np.zeros(skew + total, np.uint8)[skew:]
    bundle = ok.WorkspaceBundle(buffer, sizes, align)
    for index in range(len(sizes)):
        assert bundle.get(index) % align == 0
        bundle.get_workspace(index).numpy()[...] += 1
    assert (buffer.sum(), buffer.max(initial=0)) == (sum(sizes), any(sizes))


def test_set_moves_the_bundle_to_another_buffer(handle):
    bundle, buffer = ok.WorkspaceBundle(None, [8, 64]), handle.alloc_workspace(2000)[3:]
    bundle.set(buffer)
    chunk = bundle.get_tensor(1, ok.TensorLayout((4, 4), ok.float32))
    assert (bundle.ptr(), chunk.device, chunk.layout.alignment) == (buffer.ptr, handle.device, 256)
    assert chunk.overlaps(buffer)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float32])
def test_any_contiguous_array_serves(dtype):
    buffer = np.zeros((2, 512), dtype)
    assert ok.WorkspaceBundle(buffer, [5]).ptr() == buffer.ctypes.data


@pytest.mark.parametrize(
    ("buffer", "words"), [(np.zeros(1023, np.uint8), "1024 are needed"), (np.zeros(4096, np.uint8)[::2], "contiguous")]
)
def test_a_short_or_strided_buffer_is_refused(buffer, words):
    with pytest.raises(ok.WorkspaceError, match=words):
        ok.WorkspaceBundle(buffer, [5])


def test_a_bytearray_serves():
    buffer = bytearray(1024)
    ok.WorkspaceBundle(buffer, [5]).get_workspace(0).numpy()[...] = 1
    assert sum(buffer) == 5


def test_mistakes_are_named():
    with pytest.raises(ok.ArgumentTypeError, match=r"sizes is \[1\.5\]"):
        ok.WorkspaceBundle(None, [1.5])
    with pytest.raises(ok.ArgumentTypeError, match="workspace: a list is not"):
        ok.WorkspaceBundle([0] * 2000, [5])
    with pytest.raises(ok.OutOfRangeError, match="index is 1; the bundle has 1 chunks"):
        ok.WorkspaceBundle(None, [5]).get(1)
