"""The protobuf classes of `protos/*.proto`, by name: `from ... import InitializerConf`.

Enums and their values (`DataType`, `kFloat`) are here too. The descriptor pool is our own, so
nothing clashes with another library's package `oneflow`.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


def _load() -> dict[str, Any]:
    pool, found = descriptor_pool.DescriptorPool(), dict[str, Any]()
    compiled = (Path(__file__).parent / "protos" / "descriptors.binpb").read_bytes()
    for described in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        file = pool.AddSerializedFile(described.SerializeToString())
        for name, message in file.message_types_by_name.items():
            found[name] = message_factory.GetMessageClass(message)
            found[name].__module__ = __name__  # Where pickle looks for it.
        for name, enum in file.enum_types_by_name.items():
            found[name] = EnumTypeWrapper(enum)
            found.update(found[name].items())
    return found


_NAMES = _load()
globals().update(_NAMES)
__all__ = sorted(_NAMES)


def __getattr__(name: str) -> Any:
    # This also tells type checkers that the module has names which they cannot see.
    raise AttributeError(f"there is no message or enum called {name!r}")
