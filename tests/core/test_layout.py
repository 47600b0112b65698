import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oprkit as ok

CPU = ok.create_handle("cpu")


@st.composite
def views(draw, base):
    index = tuple(draw(st.slices(n)) for n in base.shape)
    return base[index].transpose(draw(st.permutations(range(base.ndim))))


BASE = np.arange(4 * 6 * 4, dtype=np.int32).reshape(4, 6, 4)


@given(views(BASE), st.data())
def test_slicing_and_permuting_agree_with_numpy(array, data):
    index = data.draw(hnp.basic_indices(array.shape, allow_ellipsis=False))
    np.testing.assert_array_equal(CPU.tensor(array)[index].numpy(), array[index])
    np.testing.assert_array_equal(CPU.tensor(array).permute(2, 0, 1).numpy(), array.transpose(2, 0, 1))


@given(views(BASE), st.sampled_from([(-1,), (2, -1), (-1, 2), (3, -1, 2), (1, -1, 4), (2, 2, -1)]))
def test_reshape_is_a_view_exactly_when_numpy_makes_one(array, shape):
    tensor = CPU.tensor(array)
    if array.size == 0 or array.size % -np.prod(shape):
        assert tensor.layout.try_reshape(array.size + 1) is None
        return
    expected = array.reshape(shape)
    if np.shares_memory(expected, BASE):
        np.testing.assert_array_equal(tensor.reshape(*expected.shape).numpy(), expected)
    else:
        with pytest.raises(ok.ArgumentError, match="cannot be viewed"):
            tensor.reshape(*expected.shape)


@given(views(BASE), views(BASE))
def test_overlap_means_a_shared_element(a, b):
    assert CPU.tensor(a).overlaps(CPU.tensor(b)) == bool(set(a.flat) & set(b.flat))
    assert not CPU.tensor(a).layout.may_overlap_itself()


def test_span_counts_gaps_and_negative_strides():
    layout = ok.TensorLayout((3, 4), ok.float16, (-10, 2))
    assert (layout.span, layout.nbytes, layout.is_contiguous()) == ((-40, 14), 54, False)


def test_strides_that_address_nothing_do_not_matter():
    assert ok.TensorLayout((1, 4), ok.float32, (99, 1)) == ok.TensorLayout((1, 4), ok.float32)
    assert ok.TensorLayout((0, 4), ok.float32, (3, 7), alignment=4) == ok.TensorLayout((0, 4), ok.float32)


def test_alignment_and_scale_are_part_of_a_layout():
    base = ok.TensorLayout((4,), ok.QuantizedS8(0.5))
    others = {ok.TensorLayout((4,), ok.QuantizedS8(0.25)), ok.TensorLayout((4,), ok.QuantizedS8(0.5), alignment=16)}
    assert len({base, pickle.loads(pickle.dumps(base)), *others}) == 3
    assert [CPU.alloc_workspace(600)[start:].layout.alignment for start in (0, 1, 48, 512)] == [256, 1, 16, 256]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ok.TensorLayout((2, -1), ok.float32), "none negative"),
        (lambda: ok.TensorLayout((2.5,), ok.float32), "sequence of integers"),
        (lambda: ok.TensorLayout((1,) * 8, ok.float32), "at most 7"),
        (lambda: ok.TensorLayout((2,), np.float32), "oprkit dtype"),
        (lambda: ok.TensorLayout((2,), ok.float32, (1, 1)), "needs 1 of them"),
        (lambda: ok.TensorLayout((2,), ok.float32, alignment=2), "at least 4"),
        (lambda: CPU.alloc_workspace(8).view(ok.TensorLayout((3,), ok.int32)), "reaches outside"),
        *((lambda scale=scale: ok.QuantizedS8(scale), "positive and finite") for scale in (0, -1, np.nan, 1e39, 1e-50)),
    ],
)
def test_bad_layouts_and_scales_are_refused(make, words):
    with pytest.raises(ok.OprkitError, match=words):
        make()


def test_a_layout_without_axes_is_one_row():
    scalar = ok.TensorLayout((), ok.float32)
    assert scalar.has_aligned_rows(4) and not scalar.has_aligned_rows(16)
