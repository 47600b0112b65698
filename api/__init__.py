"""oprkit: GPU operators in the style of MegDNN. Start with `create_handle`.

The names exported here and from `functional`, `torch`, `testing` and `extend` are the public API. The
other subpackages are private.
"""

from . import algos as _algos  # noqa: F401 (registers the algorithms)
from . import extend, functional
from .handle.attribute import Attribute
from .handle.base import Handle, Launch
from .handle.create import create_handle
from .handle.cuda.handle import CudaHandle, Gpu
from .handle.cuda.kernel import Kernel
from .handle.device import Device
from .handle.dtype import (
    DType,
    Quantized8Asymm,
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
from .opr.attention.backward import FusedAttnBackward
from .opr.attention.block_mask import CreateBlockMask
from .opr.attention.decode import DecodeAttn
from .opr.attention.forward import FusedAttnForward
from .opr.attention.kv_cache_append import KVCacheAppend
from .opr.attention.kv_cache_read import KVCacheRead
from .opr.attention.layer import MultiHeadAttnForward
from .opr.attention.layer_backward import MultiHeadAttnBackward
from .opr.attention.layer_param import AttnMaskType, TensorCombinationType
from .opr.attention.merge import MergeAttn
from .opr.attention.qkv_layout import MHALayout, split_qkv
from .opr.attention.scores import Alignment, BiasType
from .opr.attention.sequence_copy import PageScatter, SequenceGather, SequenceScatter
from .opr.attention.softmax import AttnSoftmax, AttnSoftmaxBackward
from .opr.attention.weights import AttnWeights
from .opr.basic.dropout import DropoutBackward, DropoutForward
from .opr.basic.elementwise import Add, Fill, Relayout, TypeCvt
from .opr.basic.matrix_mul import MatrixMul
from .opr.basic.reduce import ReduceSum
from .opr.basic.softmax import SoftmaxBackward, SoftmaxForward
from .opr.conv.conv_bias import ConvBiasForward
from .opr.conv.conv_bias_param import ComputeMode, ConvMode, Format, NonlineMode, Sparse
from .opr.conv.pooling import PoolingForward, PoolingMode
from .opr.conv.relayout_format import RelayoutFormat, RelayoutMode
from .opr.core.algorithm import Algorithm, Args, Availability, Binder, SubOperator, Unavailable, register_algorithm
from .opr.core.composed import ComposedAlgorithm, Recipe
from .opr.core.explain import AlgorithmInfo, Explanation, Finding
from .opr.core.operator import Operator, register_operator
from .opr.core.param import Param
from .opr.core.plan import Plan, Step
from .opr.core.policy import ExecutionPolicy
from .opr.core.takes import Takes
from .opr.core.tuning.results import Trial, Tuning, TuningRecord
from .opr.core.tuning.store import TuningCache
from .opr.preprocess import PreprocessedFilter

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
    "CreateBlockMask",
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
    "MergeAttn",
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
    "PoolingForward",
    "PoolingMode",
    "PreprocessedFilter",
    "Quantized8Asymm",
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
    "Takes",
    "Tensor",
    "TensorCombinationType",
    "TensorLayout",
    "Trial",
    "Tuning",
    "TuningCache",
    "TuningCacheError",
    "TuningRecord",
    "TypeCvt",
    "Unavailable",
    "UnknownNameError",
    "UnsupportedError",
    "WorkspaceBundle",
    "WorkspaceError",
    "bfloat16",
    "bool_",
    "create_handle",
    "extend",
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
