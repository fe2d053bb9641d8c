"""The two ends of a gRPC connection, and who may use them.

TCP is always mutual TLS. A Unix socket is plain, and guarded by a directory that only its owner
can enter. Call everything here on the event loop that will use the result.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import ssl
from pathlib import Path
from urllib.parse import quote

import grpc

from herds_proto.address import Address, TcpAddress, UnixAddress, parse_address
from herds_proto.credentials import SERVER_NAME, Credentials
from herds_proto.errors import AuthError, ConfigError
from herds_proto.peers import Peers

# gRPC reads these when its first channel or server is made. Its fork handlers can deadlock a plain
# `subprocess.run`, and it logs every refused connection, which we report ourselves.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its newer client engine hands each message through one more thread: a fifth of a round trip.
os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")

MESSAGE_BYTES_MAX = 64 << 20

_PING_INTERVAL_MS = 1000
_PING_TIMEOUT_MS = 4000
_CONNECT_TIMEOUT_MS = 5000

_SHARED_OPTIONS = (
    ("grpc.max_send_message_length", MESSAGE_BYTES_MAX),
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    # gRPC answers pings without the GIL, so these tell a frozen peer from a busy one. It takes
    # all of them: by default pings stop on an idle stream, and have a minute to be answered.
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
_CHANNEL_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # Links resend by themselves.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits an old one's backoff.
    ("grpc.initial_reconnect_backoff_ms", 20),
    ("grpc.max_reconnect_backoff_ms", 400),  # Jitter adds up to a fifth.
    ("grpc.min_reconnect_backoff_ms", _CONNECT_TIMEOUT_MS),  # Misnamed: it bounds one attempt.
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    ("grpc.service_config_disable_resolution", 1),
)
_SERVER_OPTIONS = (
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.server_max_unrequested_time_in_server", 86_400),  # Seconds; a kernel may hold the GIL.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 2),
)


def open_channel(peers: Peers, rank: int) -> grpc.aio.Channel:
    """A channel to `rank`, which connects on first use."""
    address = peers.address(rank)
    if isinstance(address, UnixAddress):
        with contextlib.suppress(FileNotFoundError):  # Its node has yet to make the directory.
            _require_private(address.path.parent)
        return grpc.aio.insecure_channel(_socket_uri(address), _CHANNEL_OPTIONS)
    ours = Credentials.load(peers.state_dir)
    return grpc.aio.secure_channel(
        f"dns:///{quote(str(address), safe='[]:')}",
        grpc.ssl_channel_credentials(ours.certificate, ours.key, ours.certificate),
        (*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)),
    )


def listen(peers: Peers, rank: int, bind: str | None = None) -> grpc.aio.Server:
    """The server of `rank`, bound but not started."""
    address = _bind_address(peers.address(rank), bind)
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    try:
        if isinstance(address, UnixAddress):
            _claim_socket(address.path)
            server.add_insecure_port(_socket_uri(address))
        else:
            ours = Credentials.load(peers.state_dir)
            tls = grpc.ssl_server_credentials(
                [(ours.key, ours.certificate)], ours.certificate, require_client_auth=True
            )
            _probe_port(address)
            server.add_secure_port(str(address), tls)
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"rank {rank} cannot listen on {address}: {_explain(error)}") from None
    return server


async def diagnose_refusal(
    peers: Peers, rank: int, error: grpc.aio.AioRpcError
) -> AuthError | None:
    """After a failed attempt to connect: an AuthError if the credentials are to blame.

    gRPC reports a stranger and a dead node with one status and with texts that change between
    releases, so this shakes hands once more with a TLS library that tells them apart.
    """
    address = peers.address(rank)
    if isinstance(address, UnixAddress) or error.code() != grpc.StatusCode.UNAVAILABLE:
        return None
    ours = Credentials.load(peers.state_dir)
    try:
        async with asyncio.timeout(1):
            transport, _ = await asyncio.get_running_loop().create_connection(
                asyncio.Protocol,
                address.host,
                address.port,
                ssl=ours.client_context(),
                server_hostname=SERVER_NAME,
            )
        transport.abort()
    except ssl.SSLCertVerificationError:
        return AuthError(
            f"PE {rank} at {address} holds other credentials than {ours.path}; "
            "every node and client of a cluster needs a copy of the same file"
        )
    except OSError:
        pass  # Down, frozen or still starting.
    return None


def _socket_uri(address: UnixAddress) -> str:
    return f"unix:{quote(os.fsencode(address.path))}"


def _bind_address(public: Address, bind: str | None) -> Address:
    if bind is None:
        # A name may resolve differently here than it does for the peers.
        if isinstance(public, TcpAddress) and public.ip is None:
            return TcpAddress("::", public.port)
        return public
    if isinstance(public, TcpAddress) and (":" not in bind or bind.endswith("]")):
        bind = f"{bind}:{public.port}"
    try:
        return parse_address(bind)
    except ValueError as error:
        raise ConfigError(f"cannot bind to {bind!r}: {error}") from None


def _require_private(directory: Path) -> None:
    status = directory.stat()
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise ConfigError(
            f"other users can enter {directory}, and could run any code through a node's socket "
            "there; use a directory of your own with mode 700"
        )


def _claim_socket(path: Path) -> None:
    """Make way for a socket at `path`. gRPC would replace a live one without a word."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(path.parent)
    if not path.exists():
        return
    if not path.is_socket():
        raise OSError(errno.EEXIST, "a file that is not a socket is in the way")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    path.unlink()


def _probe_port(address: TcpAddress) -> None:
    """Raise the system's reason why `address` cannot be bound, which gRPC keeps to itself."""
    host = "0.0.0.0" if address.host == "::" else address.host  # The machine may lack IPv6.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, address.port), family=family).close()


def _explain(error: OSError | RuntimeError) -> str:
    if not isinstance(error, OSError):
        return "gRPC could not bind it"
    if error.errno == errno.EADDRINUSE:
        return "the address is already in use; is this rank running already?"
    if error.errno == errno.EADDRNOTAVAIL:
        return "this machine has no such address; check --rank, or pass --bind"
    return error.strerror or str(error)
