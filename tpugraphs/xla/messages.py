"""Makes and parses XLA's protobuf messages, without any generated code.

`protos.py` declares each message as a class with annotated fields. This module builds the real
protobuf classes from those annotations when they are first needed. TensorFlow has its own
definitions of these messages, so ours live in a private descriptor pool, where they cannot clash.
"""

from functools import cache
from typing import Any, TypeVar, get_args, get_origin

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tpugraphs.xla import protos

_Message = TypeVar("_Message", bound=protos.Message)
_Field = descriptor_pb2.FieldDescriptorProto

# The protobuf type for each Python type, unless a field's annotation names another.
_WIRE_TYPES = {int: "int64", bool: "bool", bytes: "bytes"}
# The names of the enum values in `protos.Precision.operands`, indexed by their numbers.
PRECISIONS = ("default", "high", "highest")
# The same for `protos.Precision.algorithm`.
ALGORITHMS = str.split(
    "unset dot_any_f8_any_f8_f32 dot_any_f8_any_f8_f32_fast_accum dot_f16_f16_f16 dot_f16_f16_f32 "
    "dot_bf16_bf16_bf16 dot_bf16_bf16_f32 dot_bf16_bf16_f32_x3 dot_bf16_bf16_f32_x6 "
    "dot_tf32_tf32_f32 dot_tf32_tf32_f32_x3 dot_f32_f32_f32 dot_f64_f64_f64 dot_bf16_bf16_f32_x9 "
    "dot_bf16_bf16_fp8x3 dot_bf16_bf16_fp8x4"
)


def new(message_type: type[_Message], /, **fields: Any) -> _Message:
    """Returns a message of this type, with these fields set."""
    return _message_class(message_type.__name__)(**fields)


def parse(message_type: type[_Message], content: bytes) -> _Message | None:
    """Returns the message, or None if these bytes cannot be one."""
    try:
        return _message_class(message_type.__name__).FromString(content)
    except message.DecodeError:
        return None


def parse_trusted(message_type: type[_Message], content: bytes) -> _Message:
    """Returns a message that XLA or this library has just serialised, and so must be sound."""
    return _message_class(message_type.__name__).FromString(content)


def text(name: bytes) -> str:
    """Returns a name as text, even if it is not valid UTF-8."""
    return name.decode(errors="replace")


@cache
def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    """Returns a pool with a descriptor for each class in `protos`, made from its annotations."""
    file = descriptor_pb2.FileDescriptorProto(name="tpugraphs.proto", syntax="proto3")
    for message_type in protos.Message.__subclasses__():
        declared = file.message_type.add(name=message_type.__name__)
        for name, annotation in message_type.__annotations__.items():
            declared.field.append(_field(name, *get_args(annotation)))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _field(name: str, python_type: Any, tag: int, wire_type: str | None = None) -> _Field:
    """Returns the descriptor of a field, from the parts of its `Annotated[...]`."""
    field = _Field(name=name, number=tag, label=_Field.LABEL_OPTIONAL)
    if get_origin(python_type) is list:
        field.label = _Field.LABEL_REPEATED
        (python_type,) = get_args(python_type)
    if python_type in _WIRE_TYPES:
        wire_type = wire_type or _WIRE_TYPES[python_type]
        field.type = getattr(_Field, f"TYPE_{wire_type.upper()}")
    else:
        field.type = _Field.TYPE_MESSAGE
        field.type_name = f".{python_type.__name__}"
    return field
