from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class EvTensorDesc(_message.Message):
    __slots__ = ("dtype", "layout_kind", "addr", "nbytes", "sizes", "axis_semantics", "strides_bytes", "tile_sizes", "tile_align_bytes", "flags")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_KIND_FIELD_NUMBER: _ClassVar[int]
    ADDR_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    AXIS_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    STRIDES_BYTES_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZES_FIELD_NUMBER: _ClassVar[int]
    TILE_ALIGN_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    layout_kind: int
    addr: int
    nbytes: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    axis_semantics: _containers.RepeatedScalarFieldContainer[int]
    strides_bytes: _containers.RepeatedScalarFieldContainer[int]
    tile_sizes: _containers.RepeatedScalarFieldContainer[int]
    tile_align_bytes: int
    flags: int
    def __init__(self, dtype: _Optional[int] = ..., layout_kind: _Optional[int] = ..., addr: _Optional[int] = ..., nbytes: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., axis_semantics: _Optional[_Iterable[int]] = ..., strides_bytes: _Optional[_Iterable[int]] = ..., tile_sizes: _Optional[_Iterable[int]] = ..., tile_align_bytes: _Optional[int] = ..., flags: _Optional[int] = ...) -> None: ...
