"""Reads TFRecord files of `tf.train.Example` at any offset, without TensorFlow."""

import os
import struct
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from numpy.typing import NDArray

from trainmark.errors import InputError

# A record is its length (8 bytes), a checksum of that (4), the payload, and its checksum (4).
_HEADER_BYTES, FOOTER_BYTES = 12, 4
_Field = descriptor_pb2.FieldDescriptorProto
Features = dict[str, Any]


def index_records(path: Path, position: int = 0, limit: int | None = None) -> NDArray[np.int64]:
    """Return the offset and length of each record's payload, from the record at `position` on."""
    records: list[tuple[int, int]] = []
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            while position < size and len(records) != limit:
                header = os.pread(file.fileno(), 8, position)
                length = struct.unpack("<Q", header)[0] if len(header) == 8 else size
                end = position + _HEADER_BYTES + length + FOOTER_BYTES
                if end > size or not length:
                    raise InputError(
                        f"{path} breaks off at byte {position:,}: it is truncated, compressed "
                        "or not a TFRecord file. Copy it again, uncompressed."
                    )
                records.append((position + _HEADER_BYTES, length))
                position = end
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    return np.array(records, dtype=np.int64).reshape(-1, 2)


def read_example(path: Path, offset: int, length: int) -> Features:
    try:
        with path.open("rb", buffering=0) as file:
            payload = os.pread(file.fileno(), length, offset)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    return parse_example(payload, f"{path}, record at byte {offset - _HEADER_BYTES:,},")


def parse_example(payload: bytes, where: str) -> Features:
    """Return each feature as a sequence of bytes, floats or integers."""
    try:
        example = _example_class().FromString(payload)
    except message.DecodeError:
        raise InputError(f"{where} is damaged. Copy the file again.") from None
    return {
        entry.key: entry.value.int64_list.value
        or entry.value.bytes_list.value
        or entry.value.float_list.value
        for entry in example.features.feature
    }


@cache
def _example_class() -> Any:
    """Build the message class of `tf.train.Example`. A map is a list of entries on the wire."""
    one, many = _Field.LABEL_OPTIONAL, _Field.LABEL_REPEATED
    schema: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", many, _Field.TYPE_BYTES)],
        "Floats": [("value", many, _Field.TYPE_FLOAT)],
        "Ints": [("value", many, _Field.TYPE_INT64)],
        "Feature": [
            ("bytes_list", one, "Bytes"),
            ("float_list", one, "Floats"),
            ("int64_list", one, "Ints"),
        ],
        "Entry": [("key", one, _Field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in schema.items():
        added = file.message_type.add(name=name)
        for number, (field, label, kind) in enumerate(fields, start=1):
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            added.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
