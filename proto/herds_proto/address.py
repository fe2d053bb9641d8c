"""Where a node listens: a TCP port or a Unix socket, in one canonical spelling."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

SOCKET_PATH_BYTES_MAX = 103  # What fits in `sockaddr_un` on both Linux and macOS.

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]+\.)*[a-z0-9_-]*[a-z_-][a-z0-9_-]*\.?")


@dataclass(frozen=True)
class TcpAddress:
    host: str  # A lower-case name, or an IP address without brackets.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address; None for a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def machine(self) -> str:
        """A label that is equal for addresses known to be on one machine."""
        return "localhost" if self.ip is not None and self.ip.is_loopback else self.host


@dataclass(frozen=True)
class UnixAddress:
    path: Path
    machine = "localhost"

    def __str__(self) -> str:
        return f"unix:{self.path}"


Address = TcpAddress | UnixAddress


def parse_address(text: str, relative_to: Path = Path()) -> Address:
    """Read `host:port`, `[ipv6]:port` or `unix:PATH`, or raise a ValueError that says why not."""
    if not text.isprintable():
        raise ValueError("it holds an invisible character")
    if text.startswith("unix:"):
        return _parse_socket(text.removeprefix("unix:"), relative_to)
    if "://" in text:
        raise ValueError("write host:port, with no scheme")
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        raise ValueError("it has no port; write host:port")
    host = _parse_host(host)
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 1 << 16):
        raise ValueError(f"the port must be a number from 1 to 65535, not {port!r}")
    return TcpAddress(host, int(port))


def _parse_socket(text: str, relative_to: Path) -> UnixAddress:
    if not text:
        raise ValueError("it has no path; write unix:PATH")
    path = Path(os.path.abspath(relative_to / os.path.expanduser(text.removeprefix("//"))))
    if len(os.fsencode(path)) > SOCKET_PATH_BYTES_MAX:
        raise ValueError(f"the socket path {path} is longer than {SOCKET_PATH_BYTES_MAX} bytes")
    return UnixAddress(path)


def _parse_host(text: str) -> str:
    if text.startswith("[") and text.endswith("]"):
        return str(ipaddress.IPv6Address(text[1:-1]))
    if ":" in text:
        raise ValueError('an IPv6 address needs brackets and a port, as in "[::1]:7400"')
    name = text.lower()
    if name == "localhost":  # Of its two addresses, gRPC would settle for whichever is free.
        return "127.0.0.1"
    if _HOST_NAME.fullmatch(name):
        return name
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError(f"{text!r} is neither a host name nor an IP address") from None
