"""Converts between the classes of tritune.common and their protobuf messages, and holds gRPC's settings."""

import ipaddress
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

from tritune.common.errors import InputError
from tritune.common.outcome import Event, Log, Outcome, Phase, Sample
from tritune.proto import agent_pb2

Value = TypeVar("Value")
Wire = TypeVar("Wire", bound=Message)

SERVICE_TYPE = "_tritune._tcp.local."
DEFAULT_PORT = 7710
PING_INTERVAL_S = 2.0
AGENT_SILENCE_S = 10.0  # A coordinator gives an agent up after this.
COORDINATOR_SILENCE_S = 20.0  # An agent frees its GPUs after this.
GRPC_OPTIONS: tuple[tuple[str, Any], ...] = (
    ("grpc.so_reuseport", 0),  # Or two agents could share a port.
    ("grpc.enable_http_proxy", 0),  # Or a proxy variable would capture the traffic.
    ("grpc.enable_retries", 0),  # Retrying keeps what was sent in memory.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a dead connection.
    ("grpc.max_receive_message_length", 64 << 20),
)
_EVENTS: dict[str, type[Event]] = {"phase": Phase, "sample": Sample, "log": Log, "outcome": Outcome}


def to_wire(value: msgspec.Struct, kind: type[Wire]) -> Wire:
    return kind(**msgspec.to_builtins(value, builtin_types=(bytes,)))


def from_wire(message: Message, kind: type[Value]) -> Value:
    return msgspec.convert(_plain(message), kind)


def event_to_wire(event: Event) -> agent_pb2.Event:
    return agent_pb2.Event(**{type(event).__name__.lower(): msgspec.to_builtins(event, builtin_types=(bytes,))})


def event_from_wire(message: agent_pb2.Event) -> Event:
    name = message.WhichOneof("kind")
    assert name is not None
    return from_wire(getattr(message, name), _EVENTS[name])


def _plain(message: Any) -> dict[str, Any]:
    plain = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None:
            plain[field.name] = list(value) if field.is_repeated else value
        elif field.message_type.GetOptions().map_entry:
            plain[field.name] = dict(value)
        elif field.is_repeated:
            plain[field.name] = [_plain(item) for item in value]
        elif message.HasField(field.name):
            plain[field.name] = _plain(value)
    return plain


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = address, str(DEFAULT_PORT)
    if not host or "/" in host or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise InputError(f"'{address}' is not an address. Write HOST:PORT, such as 10.0.0.5:{DEFAULT_PORT}.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
