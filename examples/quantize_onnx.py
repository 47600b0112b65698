"""Quantise an image classifier to int8 with ONNX Runtime's `quantize_static`, for onnx_int8.py.

    python examples/quantize_onnx.py MODEL OUTPUT.onnx [--per-channel] [--qlinear] [--images FILE...]

MODEL is a float .onnx file, or a Transformers model: a name on the Hugging Face hub, or a folder.
"""

import argparse
import tempfile
from pathlib import Path

import onnx
import transformers
from google.protobuf.message import DecodeError
from int8.photographs import FOR_CALIBRATION, as_batch, bundled
from int8.quantising import export, quantise
from int8.reader import input_shape
from onnxruntime.quantization import QuantFormat

SIDE = 224


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--per-channel", action="store_true", help="give each filter a scale for each output channel")
    parser.add_argument("--qlinear", action="store_true", help="write QLinearConv nodes, and not the QDQ form")
    parser.add_argument(
        "--images", nargs="+", type=Path, metavar="FILE", help="to calibrate; default: nine from scikit-image"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    form = QuantFormat.QOperator if options.qlinear else QuantFormat.QDQ
    with tempfile.TemporaryDirectory() as folder:
        try:
            if (source := Path(options.model)).suffix != ".onnx":
                model = transformers.AutoModelForImageClassification.from_pretrained(options.model)
                export(model, SIDE, source := Path(folder, "float.onnx"))
            elif options.output.exists() and options.output.samefile(source):
                raise ValueError(f"{options.output} is the float model itself; name another file")
            height, width = (side or SIDE for side in input_shape(onnx.load(source))[1][2:])
            images = as_batch(options.images or bundled(FOR_CALIBRATION), height, width)
            quantise(source, options.output, images, per_channel=options.per_channel, quant_format=form)
        except (OSError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
            parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")
    print(f"Wrote {options.output}, calibrated on {len(images)} photographs.")


if __name__ == "__main__":
    main()
