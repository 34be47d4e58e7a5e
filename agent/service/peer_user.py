"""Finds the user at the other end of a loopback connection, in the kernel's tables of TCP sockets."""

import ipaddress
import sys
import urllib.parse
from pathlib import Path

from tritune.common import wire

_ESTABLISHED = "01"  # The tables give every closed socket to root.
_TRIES = 3  # A table that changes while it is read may leave a row out.


def owner_of(peer: str, port: int) -> int | None:
    """Returns the uid that owns the socket from which a peer reaches our port, or None if that cannot be told.

    `peer` is as gRPC gives it, such as `ipv4:127.0.0.1:40000` or `ipv6:%5B::1%5D:40000`.
    """
    host, peers_port = wire.split_address(urllib.parse.unquote(peer.partition(":")[2]))
    address = ipaddress.ip_address(host)
    spellings = [address.packed]
    if address.version == 4:  # An IPv6 socket can connect to an IPv4 address too.
        spellings.append(ipaddress.ip_address(f"::ffff:{address}").packed)
    local = {f"{_as_in_table(packed)}:{peers_port:04X}" for packed in spellings}
    for _ in range(_TRIES):
        lines = (line for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines())
        rows = (line.split() for line in lines if f":{peers_port:04X} " in line)
        ours = (row for row in rows if row[1] in local and row[2].endswith(f":{port:04X}"))
        owners = {int(row[7]) for row in ours if row[3] == _ESTABLISHED}
        if owners:
            return owners.pop() if len(owners) == 1 else None
    return None


def _as_in_table(packed: bytes) -> str:
    return "".join(f"{int.from_bytes(packed[at : at + 4], sys.byteorder):08X}" for at in range(0, len(packed), 4))
