"""oprkit: GPU operators in the style of MegDNN. Start with `create_handle`.

The names exported here and from `functional`, `torch` and `testing` are the public API. The
other subpackages are private.
"""

from . import algos as _algos  # noqa: F401 (registers the algorithms)
from . import functional
from .handle.attribute import Attribute
from .handle.base import Handle, Launch
from .handle.create import create_handle
from .handle.cuda.handle import CudaHandle, Gpu
from .handle.cuda.kernel import Kernel
from .handle.device import Device
from .handle.dtype import (
    DType,
    QuantizedF8,
    QuantizedS8,
    QuantizedS32,
    bfloat16,
    bool_,
    float16,
    float32,
    int32,
    int64,
    uint8,
)
from .handle.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    DeviceMismatchError,
    NoAlgorithmError,
    OprkitError,
    OutOfRangeError,
    TuningCacheError,
    UnknownNameError,
    UnsupportedError,
    WorkspaceError,
)
from .handle.layout import TensorLayout
from .handle.strategy import Strategy
from .handle.tensor import Tensor
from .handle.workspace import WorkspaceBundle
from .opr.algorithm import Algorithm, Args, Availability, Binder, SubOperator, Unavailable, register_algorithm
from .opr.attn_softmax import AttnSoftmax, AttnSoftmaxBackward
from .opr.attn_weights import AttnWeights
from .opr.composed import ComposedAlgorithm, Recipe
from .opr.conv_bias import ConvBiasForward
from .opr.conv_bias_param import ComputeMode, ConvMode, Format, NonlineMode, Sparse
from .opr.decode_attn import DecodeAttn
from .opr.dropout import DropoutBackward, DropoutForward
from .opr.elementwise import Add, Fill, Relayout
from .opr.explain import AlgorithmInfo, Explanation, Finding
from .opr.fused_attn import FusedAttnForward
from .opr.fused_attn_backward import FusedAttnBackward
from .opr.kv_cache_append import KVCacheAppend
from .opr.kv_cache_read import KVCacheRead
from .opr.matrix_mul import MatrixMul
from .opr.multi_head_attn import MultiHeadAttnForward
from .opr.multi_head_attn_backward import MultiHeadAttnBackward
from .opr.multi_head_attn_param import AttnMaskType, TensorCombinationType
from .opr.operator import Operator, register_operator
from .opr.param import Param
from .opr.plan import Plan, Step
from .opr.policy import ExecutionPolicy
from .opr.preprocess import PreprocessedFilter
from .opr.qkv_layout import MHALayout, split_qkv
from .opr.reduce import ReduceSum
from .opr.relayout_format import RelayoutFormat, RelayoutMode
from .opr.scores import Alignment, BiasType
from .opr.sequence_copy import PageScatter, SequenceGather, SequenceScatter
from .opr.softmax import SoftmaxBackward, SoftmaxForward
from .opr.tuning.results import Trial, Tuning, TuningRecord
from .opr.tuning.store import TuningCache

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Algorithm",
    "AlgorithmInfo",
    "Alignment",
    "Args",
    "ArgumentError",
    "ArgumentTypeError",
    "AttnMaskType",
    "AttnSoftmax",
    "AttnSoftmaxBackward",
    "AttnWeights",
    "Attribute",
    "Availability",
    "BiasType",
    "Binder",
    "CompileError",
    "ComposedAlgorithm",
    "ComputeMode",
    "ConvBiasForward",
    "ConvMode",
    "CudaHandle",
    "DType",
    "DecodeAttn",
    "Device",
    "DeviceError",
    "DeviceMismatchError",
    "DropoutBackward",
    "DropoutForward",
    "ExecutionPolicy",
    "Explanation",
    "Fill",
    "Finding",
    "Format",
    "FusedAttnBackward",
    "FusedAttnForward",
    "Gpu",
    "Handle",
    "KVCacheAppend",
    "KVCacheRead",
    "Kernel",
    "Launch",
    "MHALayout",
    "MatrixMul",
    "MultiHeadAttnBackward",
    "MultiHeadAttnForward",
    "NoAlgorithmError",
    "NonlineMode",
    "Operator",
    "OprkitError",
    "OutOfRangeError",
    "PageScatter",
    "Param",
    "Plan",
    "PreprocessedFilter",
    "QuantizedF8",
    "QuantizedS8",
    "QuantizedS32",
    "Recipe",
    "ReduceSum",
    "Relayout",
    "RelayoutFormat",
    "RelayoutMode",
    "SequenceGather",
    "SequenceScatter",
    "SoftmaxBackward",
    "SoftmaxForward",
    "Sparse",
    "Step",
    "Strategy",
    "SubOperator",
    "Tensor",
    "TensorCombinationType",
    "TensorLayout",
    "Trial",
    "Tuning",
    "TuningCache",
    "TuningCacheError",
    "TuningRecord",
    "Unavailable",
    "UnknownNameError",
    "UnsupportedError",
    "WorkspaceBundle",
    "WorkspaceError",
    "bfloat16",
    "bool_",
    "create_handle",
    "float16",
    "float32",
    "functional",
    "int32",
    "int64",
    "register_algorithm",
    "register_operator",
    "split_qkv",
    "uint8",
]
