"""The HAL's structs other than the model's. The .proto files describe each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.enums import ErrorStatus, ExecutionPreference, OperandType, Priority
from nnhal.hal.model import Bytes, DataLocation, ExtensionNameAndPrefix, Memory


@dataclass(frozen=True, slots=True, kw_only=True)
class PerformanceInfo:
    exec_time: float
    power_usage: float


@dataclass(slots=True, kw_only=True)
class OperandPerformance:
    type: OperandType
    info: PerformanceInfo


@dataclass(slots=True, kw_only=True)
class Capabilities:
    relaxed_float32to_float16_performance_scalar: PerformanceInfo
    relaxed_float32to_float16_performance_tensor: PerformanceInfo
    operand_performance: list[OperandPerformance]
    if_performance: PerformanceInfo
    while_performance: PerformanceInfo


@dataclass(slots=True, kw_only=True)
class ExtensionOperandTypeInformation:
    type: int
    is_tensor: bool
    byte_size: int


@dataclass(slots=True, kw_only=True)
class Extension:
    name: str
    operand_types: list[ExtensionOperandTypeInformation] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class NumberOfCacheFiles:
    num_model_cache: int
    num_data_cache: int


@dataclass(slots=True, kw_only=True)
class TokenValuePair:
    token: int
    value: bytes = b""


@dataclass(slots=True, kw_only=True)
class PrepareModelConfig:
    preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER
    priority: Priority = Priority.MEDIUM
    deadline_ns: int = -1
    cache_token: bytes = b""
    compilation_hints: list[TokenValuePair] = field(default_factory=list)
    extension_name_to_prefix: list[ExtensionNameAndPrefix] = field(default_factory=list)
    max_batch: int = 0
    reference_kernels: bool = False


@dataclass(slots=True, kw_only=True)
class Partition:
    """Consecutive operations that one engine runs."""

    engine: str  # "litert", "numpy", "onnxruntime", "ev", "plan" (IF and WHILE), "folded" or "deferred"
    operators: Sequence[str]
    operations: Sequence[int]  # their indexes in the subgraph
    subgraph: int = 0  # 0 is the main one, n is `referenced[n - 1]`
    note: str = ""  # why this engine, such as the resolved run target


@dataclass(slots=True, kw_only=True)
class RequestArgument:
    has_no_value: bool = False
    location: DataLocation = field(default_factory=DataLocation)
    dimensions: Sequence[int] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class RequestMemoryPool:
    """Memory, or the token of a device buffer."""

    pool: Memory | None = None
    token: int | None = None


@dataclass(slots=True, kw_only=True)
class Request:
    inputs: list[RequestArgument] = field(default_factory=list)
    outputs: list[RequestArgument] = field(default_factory=list)
    pools: list[RequestMemoryPool] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutionConfig:
    measure_timing: bool = False
    loop_timeout_duration_ns: int = -1
    execution_hints: Sequence[TokenValuePair] = ()
    extension_name_to_prefix: Sequence[ExtensionNameAndPrefix] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    time_on_device_ns: int = -1
    time_in_driver_ns: int = -1


@dataclass(slots=True, kw_only=True)
class OutputShape:
    dimensions: Sequence[int]
    is_sufficient: bool


@dataclass(slots=True, kw_only=True)
class ExecutionResult:
    output_sufficient_size: bool
    output_shapes: list[OutputShape]
    timing: Timing = field(default_factory=Timing)
    outputs: list[Bytes] = field(default_factory=list, repr=False)


@dataclass(slots=True, kw_only=True)
class ExecutionInfo:
    """What getExecutionInfo returns."""

    status: ErrorStatus
    timing_launched: Timing = field(default_factory=Timing)
    timing_fenced: Timing = field(default_factory=Timing)


@dataclass(slots=True, kw_only=True)
class BufferDesc:
    dimensions: Sequence[int] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class BufferRole:
    model_index: int = 0
    io_index: int = 0
    probability: float = 1.0
