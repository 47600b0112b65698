import copy
import gc
import pickle
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_close, decode_inputs, qkv, reference
from torch.multiprocessing.reductions import StorageWeakRef

import oprkit as ok


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_import_loads_no_gpu_library_and_no_torch():
    # Some releases of cuda-bindings import `cuda` as Python starts.
    code = """
import sys
before = set(sys.modules)
import oprkit, oprkit.testing
print(*{"cupy", "cuda", "cudnn", "nvmath", "torch"} & {name.split(".")[0] for name in set(sys.modules) - before})
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack], ids=["torch", "dlpack"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int32", "int64", "uint8", "bool"])
def test_torch_views_come_and_go_without_a_copy(handle, dtype, wrap):
    view = torch.arange(48, device=str(handle.device)).to(getattr(torch, dtype)).view(6, 8)[1:, ::2].T
    tensor = handle.tensor(wrap(view))
    assert (tensor.ptr, tensor.shape, tensor.strides, tensor.dtype.name) == (view.data_ptr(), (4, 5), (2, 8), dtype)
    back = torch.from_dlpack(tensor)
    assert back.data_ptr() == view.data_ptr()
    assert back.dtype == view.dtype
    assert torch.equal(back, view)


def test_bfloat16_torch_tensors_are_written_in_place(handle):
    arrays = qkv(dtype=ok.bfloat16)
    q, k, v = (torch.tensor(x.astype(np.float32), device=str(handle.device)).bfloat16() for x in arrays.values())
    out = torch.empty_like(q)
    result = handle.create_operator("FusedAttn")(q, k, v, out=out)
    assert result.out.ptr == out.data_ptr()
    assert_close(out.float().cpu(), reference(**arrays).out, 2e-2)


def test_cupy_arrays_are_taken_as_they_are(cuda_handle):
    import cupy

    source = cupy.arange(32, dtype=cupy.float32).reshape(4, 8)[::-1, :3]
    result = cuda_handle.create_operator("Relayout")(source, workspace=cupy.empty(9, cupy.uint8)).dst
    assert cuda_handle.tensor(source).ptr == source.data.ptr
    assert (cupy.from_dlpack(result) == source).all()


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(3), "float64 is not supported"),
        (np.zeros(3, ">f4"), ">f4 is not supported"),
        (np.zeros(3, np.int8), "needs a scale"),
        (torch.zeros(3, dtype=torch.complex64), "complex64 is not supported"),
        (torch.zeros(3, dtype=torch.float8_e5m2), "float8_e5m2 is not supported"),
        (torch.eye(3).to_sparse(), "sparse"),
        (OnlyDLPack(np.zeros(3, np.int16)), "int16 is not supported"),
        ([1.0, 2.0], "a list is not"),
    ],
)
def test_what_is_not_supported_is_a_type_error(cpu_handle, array, words):
    with pytest.raises(TypeError, match=f"src: .*{words}"):
        cpu_handle.create_operator("Relayout")(array)


def test_tensor_relabels_and_never_converts(handle):
    values = np.array([[1, -2], [3, 4]], np.int8).T
    tensor = handle.tensor(values, ok.QuantizedS8(0.5))
    assert (tensor.dtype, tensor.strides) == (ok.QuantizedS8(0.5), (1, 2))
    np.testing.assert_array_equal(tensor.numpy(), values)
    as_bytes = np.array([1.5], ml_dtypes.float8_e4m3fn).view(np.uint8)
    assert handle.tensor(as_bytes, ok.QuantizedF8(1)).numpy()[0] == 1.5
    with pytest.raises(TypeError, match="convert it first"):
        handle.tensor(np.zeros(2, np.float32), ok.float16)


def test_from_pointer_keeps_its_owner_alive_through_views():
    memory = np.arange(6, dtype=np.int32)
    alive = weakref.ref(memory)
    view = ok.Tensor.from_pointer(memory.ctypes.data, ok.TensorLayout((2, 3), ok.int32), "cpu", owner=memory)[1].numpy()
    del memory
    gc.collect()
    assert alive() is not None
    assert view.tolist() == [3, 4, 5]


def test_an_array_on_another_device_is_an_error(cpu_handle):
    elsewhere = ok.Tensor.from_pointer(4096, ok.TensorLayout((2,), ok.float32), "cuda:1")
    with pytest.raises(ok.DeviceMismatchError, match="src is on cuda:1, but the handle is on cpu"):
        cpu_handle.create_operator("Relayout")(elsewhere)
    with pytest.raises(ok.DeviceMismatchError, match="meta"):
        cpu_handle.create_operator("Relayout")(torch.zeros(2, device="meta"))


def test_split_qkv_reads_its_sizes_from_a_five_axis_buffer():
    buffer = np.arange(5 * 2 * 4 * 3 * 8, dtype=np.float32).reshape(5, 2, 4, 3, 8)
    for part, view in enumerate(ok.split_qkv(buffer, "sbh_interleaved")):
        np.testing.assert_array_equal(view.numpy(), buffer[:, :, :, part].swapaxes(0, 1))
    with pytest.raises(ok.ArgumentError, match=r"QKV_INTERLEAVED needs \[B, S, 3, H, D\]"):
        ok.split_qkv(buffer, ok.MHALayout.QKV_INTERLEAVED)


def test_a_step_keeps_torch_memory_that_its_tensor_has_let_go_of(cpu_handle):
    src, dst = torch.ones(1 << 16), torch.zeros(1 << 16)
    step, storage = cpu_handle.create_operator("Relayout").plan(src, dst).bind(src, dst), src.untyped_storage()
    alive = StorageWeakRef(storage)
    src.data = torch.zeros(3)
    del storage
    gc.collect()
    assert not alive.expired()
    step()
    assert (dst == 1).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_tensor_is_not_duplicated_into_a_dangling_pointer(cpu_handle, duplicate):
    tensor = cpu_handle.tensor(np.ones(3, np.float32))
    assert copy.copy(tensor).ptr == tensor.ptr
    with pytest.raises(ok.ArgumentTypeError, match="use its numpy"):
        duplicate(tensor)


@pytest.mark.parametrize("index", [1, np.s_[..., 0], np.s_[0, ..., ::-2], np.s_[1, 2, 3, ...], np.s_[:, 1:1], ...])
def test_indexing_and_asarray_follow_numpy(cpu_handle, index):
    array = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    np.testing.assert_array_equal(np.asarray(cpu_handle.tensor(array)[index]), array[index], strict=True)


@pytest.mark.parametrize(
    ("index", "built_in"), [(2, IndexError), ((0, 0, 0), IndexError), (None, TypeError), ([0, 1], TypeError)]
)
def test_a_bad_index_is_refused(cpu_handle, index, built_in):
    with pytest.raises(ok.OprkitError, match="index") as raised:
        cpu_handle.tensor(np.zeros((2, 3), np.int32))[index]
    assert isinstance(raised.value, built_in)


def test_a_misaligned_array_is_named(cpu_handle):
    with pytest.raises(ok.ArgumentError, match="src: alignment is 1 bytes"):
        cpu_handle.create_operator("Relayout")(np.zeros(9, np.uint8)[1:].view(np.float32))


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class OldDLPack:
    """A producer from before DLPack 1, which cannot say that an array is read-only."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class JaxArray(OldDLPack):
    __module__ = "jaxlib._jax"


class DynamicJaxprTracer:
    @property
    def __dlpack__(self):
        raise RuntimeError("it has no value yet")


def test_arrays_that_must_not_change_are_read_and_never_written(handle):
    operator, ones = handle.create_operator("Relayout"), torch.ones(4, device=str(handle.device))
    operator.exec(JaxArray(ones), OldDLPack(copied := torch.zeros_like(ones)))
    assert copied.tolist() == [1] * 4
    assert torch.from_dlpack(handle.tensor(JaxArray(ones))).tolist() == [1] * 4
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False
    is_gpu = handle.device.kind == "cuda"
    for dst in (
        JaxArray(copied),
        OnlyInterface(copied, data=(copied.data_ptr(), True)) if is_gpu else OnlyDLPack(frozen),
    ):
        with pytest.raises(ok.ArgumentError, match="dst is read-only"):
            operator.exec(2 * ones, dst)
    inputs = {name: torch.tensor(x, device=ones.device) for name, x in decode_inputs([5]).items()}
    with pytest.raises(ok.ArgumentError, match="k_cache is read-only"):
        ok.functional.decode_attention(**inputs | {"k_cache": JaxArray(inputs["k_cache"])})
    assert copied.tolist() == [1] * 4


def test_an_array_that_gives_no_memory_is_named_with_the_cause(cpu_handle):
    with pytest.raises(ok.ArgumentTypeError, match=r"DynamicJaxprTracer gave no memory .*outside jit"):
        ok.functional.attention(*[DynamicJaxprTracer()] * 3)
    with pytest.raises(ok.ArgumentTypeError, match=r"src: a OnlyDLPack gave no memory .*BufferError"):
        cpu_handle.create_operator("Relayout")(OnlyDLPack(np.zeros(3, ">f4")))


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack, OnlyInterface], ids=lambda wrap: wrap.__name__)
@pytest.mark.parametrize("front", ["function", "wrapped function", "short call", "exec", "wrapped exec", "step"])
def test_another_librarys_array_is_kept_until_its_kernel_has_run(cuda_handle, wrap, front):
    handle = ok.functional.shared_handle("cuda") if "function" in front else cuda_handle
    operator, dst = handle.create_operator("Relayout"), cuda_handle.empty(ok.TensorLayout((8,), ok.float32))

    def copy_a_temporary():
        ones = torch.ones(8, device="cuda")
        src = handle.tensor(wrap(ones)) if "wrapped" in front else wrap(ones)
        if "function" in front:
            ok.functional.run("Relayout", src)
        elif front == "step":
            operator.plan(src, dst).bind(src, dst)()
        else:
            (operator if front == "short call" else operator.exec)(src, dst)
        return StorageWeakRef(ones.untyped_storage())

    copy_a_temporary()
    handle.synchronize()
    torch.cuda._sleep(2_000_000_000)
    alive = [copy_a_temporary() for _ in range(2)]
    handle.poll()
    assert not any(each.expired() for each in alive)
    handle.synchronize()
    gc.collect()
    assert all(each.expired() for each in alive)


def test_an_array_with_only_the_cuda_array_interface_is_taken_after_its_streams_work(cuda_handle):
    import cupy

    operator, side = cuda_handle.create_operator("Relayout"), torch.cuda.Stream()
    memory = torch.zeros(6, 8, device="cuda")
    view = memory[1:, ::2]
    operator(view)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        memory.fill_(3)
    assert (operator(OnlyInterface(view, stream=side.cuda_stream)).dst.numpy() == 3).all()
    assert cuda_handle.tensor(OnlyInterface(view)).strides == (8, 2)
    assert cuda_handle.tensor(OnlyInterface(cupy.empty((0, 3), cupy.float16))).shape == (0, 3)
    arrays = qkv()
    out = ok.functional.attention(*(OnlyInterface(cupy.asarray(each)) for each in arrays.values()))
    assert_close(out, reference(**arrays).out)


@pytest.mark.parametrize("dtype", [ok.float32, ok.float16, ok.bfloat16, ok.int64, ok.bool_], ids=str)
def test_cupy_views_a_tensor_without_a_copy(cuda_handle, dtype):
    import cupy

    values = np.arange(24).reshape(4, 6).astype(dtype.storage)
    tensor = cuda_handle.tensor(values)[1:, ::2]
    view = cupy.asarray(tensor)
    assert (view.data.ptr, view.dtype) == (tensor.ptr, dtype.storage)
    del tensor
    np.testing.assert_array_equal(cuda_handle.tensor(view).numpy(), values[1:, ::2])
