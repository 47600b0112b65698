"""`conv_bias` in `functional` and `oprkit.torch`: memory formats, gradients and mistakes."""

import numpy as np
import pytest
import torch

import oprkit as ok
import oprkit.torch as okt
from oprkit import functional


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


FRONTS = {
    "functional": lambda: functional.conv_bias,
    "torch": lambda: okt.conv_bias,
    "compiled": lambda: compiled(okt.conv_bias),
}
EAGER = pytest.mark.parametrize("conv_bias", [functional.conv_bias, okt.conv_bias], ids=["functional", "torch"])


@pytest.mark.parametrize("format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("inputs", [1, 8])
@pytest.mark.parametrize("front", FRONTS)
def test_floats_keep_their_memory_format(make, front, inputs, format):
    shapes = (2, inputs, 7, 9), (6, inputs, 3, 2), (1, 6, 1, 1), (2, 6, 4, 10)
    src, filter, bias, z = (make(*shape, grad=False) for shape in shapes)
    dst = FRONTS[front]()(src.clone(memory_format=format), filter, bias, z, stride=(2, 1), padding=1)
    assert dst.is_contiguous(memory_format=format)
    src, filter, bias, z = (x.cpu().double() for x in (src, filter, bias, z))
    make.assert_close(dst, torch.conv2d(src, filter, bias.flatten(), (2, 1), 1) + z)


@pytest.mark.parametrize("front", FRONTS)
def test_grouped_int8_keeps_channels_last_in_a_slice(make, front):
    src, filter = ((30 * make(*shape, grad=False)).char() for shape in ((2, 12, 7, 9), (2, 3, 4, 3, 3)))
    src = src.to(memory_format=torch.channels_last)[:, :8, 1:]
    scales = {"src_scale": 0.5, "filter_scale": make.ints(1, 2, 4, 1, 2, 4).float(), "sparse": "GROUP"}
    dst = FRONTS[front]()(src, filter, **scales)
    assert dst.is_contiguous(memory_format=torch.channels_last)
    sums = torch.conv2d(src.cpu().double(), filter.cpu().double().flatten(0, 1), groups=2)
    assert torch.equal(dst.cpu().double(), sums * 0.5 * scales["filter_scale"].cpu()[:, None, None])


@pytest.mark.parametrize("kind", ["array", "Tensor"])
def test_other_libraries_keep_channels_last(handle, kind):
    is_cupy = kind == "array" and handle.device.kind == "cuda"
    convert = pytest.importorskip("cupy").array if is_cupy else np.array if kind == "array" else handle.tensor
    src, filter = (
        np.random.default_rng(0).integers(-4, 4, shape).astype(np.float32) for shape in ((2, 5, 6, 3), (4, 3, 2, 2))
    )
    view = convert(src).permute(0, 3, 1, 2) if kind == "Tensor" else convert(src).transpose(0, 3, 1, 2)
    dst = functional.conv_bias(view, convert(filter))
    assert type(dst) is type(view)
    assert dst.strides[1] < dst.strides[3] < dst.strides[2]
    expected = torch.conv2d(torch.tensor(src).permute(0, 3, 1, 2), torch.tensor(filter))
    np.testing.assert_array_equal(dst.get() if is_cupy else dst.numpy() if kind == "Tensor" else dst, expected)


def test_inductor_keeps_channels_last(make):
    def layers(x, filter):
        return okt.conv_bias(okt.conv_bias(x * 2, filter, padding=1).relu(), filter)

    x, filter = make(2, 8, 6, 7, grad=False).to(memory_format=torch.channels_last), make(8, 8, 3, 3, grad=False) / 8
    dst = compiled(layers, "inductor")(x, filter)
    assert dst.is_contiguous(memory_format=torch.channels_last)
    make.assert_close(dst, layers(x.contiguous(), filter))


@pytest.mark.parametrize("format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("front", ["torch", "compiled"])
def test_trainable_weights_run_forward_and_say_why_not_backward(make, front, format):
    src, filter = make(1, 4, 5, 5, grad=False).to(memory_format=format), torch.nn.Parameter(make(2, 4, 3, 3))
    dst = FRONTS[front]()(src, filter).relu_()
    make.assert_close(dst, torch.conv2d(src.cpu().double(), filter.cpu().double()).relu())
    with pytest.raises(ok.UnsupportedError, match="filter requires grad, but conv_bias is for inference"):
        dst.sum().backward()
    assert filter.grad is None


def test_a_scale_may_be_a_tensor_unless_it_would_lose_a_gradient():
    src, scale = torch.full((1, 1, 1, 1), 4, dtype=torch.int8), torch.tensor(0.5, requires_grad=True)
    for name in ("src_scale", "z_scale", "dst_scale"):
        with pytest.raises(ok.UnsupportedError, match=f"{name} requires grad"):
            okt.conv_bias(src, src, **{"src_scale": 1, "filter_scale": 1, name: scale})
    with torch.no_grad():
        assert okt.conv_bias(src, src, src_scale=scale, filter_scale=1).item() == 8
    with pytest.raises(ok.UnsupportedError, match="filter_scale requires grad"):
        okt.conv_bias(src, src, src_scale=1, filter_scale=scale[None]).sum().backward()


@pytest.mark.parametrize("format", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize(("dtype", "middle"), [(torch.int8, 0), (torch.uint8, 128)], ids=str)
@pytest.mark.parametrize("front", FRONTS)
def test_zero_points_and_uneven_padding(make, front, dtype, middle, format):
    shapes = (2, 8, 7, 9), (6, 8, 3, 3), (2, 6, 8, 8)
    src, filter, z = ((20 * make(*shape, grad=False)).round().clamp(-99, 99) for shape in shapes)
    stored = (src + middle + 19).to(dtype, memory_format=format), filter.char(), None, (z + 100).byte()
    scales = {"src_scale": 0.5, "filter_scale": 0.25, "z_scale": 3.0, "dst_scale": 8.0}
    zero_points = {"src_zero_point": middle + 19, "z_zero_point": 100, "dst_zero_point": middle - 30}
    dst = FRONTS[front]()(*stored, padding=(1, 0, 2, 1), **scales, **zero_points)
    assert dst.dtype == dtype and dst.is_contiguous(memory_format=format)
    sums = torch.conv2d(torch.nn.functional.pad(src.cpu().double(), (0, 1, 1, 2)), filter.cpu().double())
    expected = ((sums / 8 + 3 * z.cpu()) / 8 - 30).clamp(-128, 127) + middle
    assert (dst.cpu() - expected).abs().max() <= 0.5


@EAGER
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filter": torch.ones(1, 1, 1, 1, dtype=torch.uint8)}, "filter is uint8; it must be symmetric int8"),
        ({"src_scale": None}, "src is uint8, so it needs src_scale"),
        ({"src_zero_point": -1}, "zero point of quint8 is -1; it must be from 0 to 255"),
        ({"src_zero_point": 1.5}, "1.5"),
        ({"z_zero_point": 3}, "z_zero_point is 3, so it needs z_scale"),
        ({"dst_zero_point": 3}, "dst_zero_point is 3, so it needs dst_scale"),
        ({"dst_zero_point": np.array(3)}, "dst_zero_point is 3, so it needs dst_scale"),
    ],
)
def test_a_zero_point_is_never_dropped(conv_bias, change, message):
    ones = torch.ones(1, 1, 1, 1)
    with pytest.raises(ok.OprkitError, match=message):
        conv_bias(**{"src": ones.byte(), "filter": ones.char(), "src_scale": 1, "filter_scale": 1} | change)


@EAGER
@pytest.mark.parametrize("zero", [np.uint8(0), np.array(0)], ids=["scalar", "array"])
def test_a_numpy_zero_point_of_nothing_is_taken_with_or_without_a_scale(conv_bias, zero):
    twos = torch.full((1, 1, 1, 1), 2)
    zero_points = {"src_zero_point": zero, "z_zero_point": zero, "dst_zero_point": zero}
    assert conv_bias(twos.byte(), twos.char(), src_scale=1, filter_scale=1, **zero_points).item() == 4


@pytest.mark.parametrize("name", ["src_zero_point", "z_zero_point", "dst_zero_point"])
def test_a_bool_is_no_zero_point_with_or_without_a_scale(name):
    ones = np.ones((1, 1, 1, 1), np.int8)
    with pytest.raises(ok.ArgumentTypeError, match="is False; it must be an integer"):
        functional.conv_bias(ones, ones, src_scale=1, filter_scale=1, **{name: False})


def test_the_operator_says_how_to_label_uint8(cpu_handle):
    signed, operator = ok.TensorLayout((1, 1, 1, 1), ok.QuantizedS8(1)), cpu_handle.create_operator("ConvBias")
    for change in ({"src": ok.TensorLayout((1, 1, 1, 1), ok.uint8)}, {"dst": ok.uint8}):
        with pytest.raises(ok.ArgumentTypeError, match="Give it a scale with Quantized8Asymm"):
            operator.deduce_layout(**{"src": signed, "filter": signed} | change)


@EAGER
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": None}, "NoneType"),
        ({"src": [1], "src_scale": 1}, "list"),
        ({"filter": None}, "filter"),
        ({"bias": 1.5}, "float"),
        ({"bias": torch.ones(2)}, r"\[1, 2, 1, 1\]"),
        ({"bias": torch.ones(1, 3, 1, 1)}, r"bias is float32\[1,3,1,1\].*\[1, 2, 1, 1\]"),
        ({"filter": torch.ones(2, 3, 3, 3)}, "it has 4 channels; filter takes 3"),
        ({"stride": 1.5}, "stride"),
        ({"stride": None}, "stride"),
        ({"padding": (1, 2, 3)}, r"padding is \(1, 2, 3\)"),
        ({"padding": "same"}, "padding is 'same'"),
        ({"dilation": [[1], [1]]}, "dilat"),
        ({"dilation": 2**70}, "dilat"),
        ({"format": None}, "format"),
        ({"nonline_mode": "GELU6"}, "nonline_mode"),
        ({"src_scale": "small"}, "'small'"),
        ({"src_scale": 0.5}, "float32"),
    ],
)
def test_mistakes_are_named(conv_bias, change, message):
    arrays = {"src": torch.ones(1, 4, 5, 5).to(memory_format=torch.channels_last), "filter": torch.ones(2, 4, 3, 3)}
    with pytest.raises(ok.OprkitError, match=message):
        conv_bias(**arrays | change)
