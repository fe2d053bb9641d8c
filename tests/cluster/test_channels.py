"""Who gets in, and how soon a lost peer is noticed, on real gRPC."""

import asyncio
import contextlib
import ctypes
import functools
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from herds_proto.credentials import FILE_NAME, SERVER_NAME, Credentials
from herds_proto.errors import AuthError, ConfigError
from herds_proto.link.channels import MESSAGE_BYTES_MAX, diagnose_refusal, listen, open_channel
from herds_proto.peers import Peers

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def peers_at(directory, address):
    directory.mkdir(exist_ok=True)
    (directory / "peers.yaml").write_text(f'peers: ["{address}"]')
    return Peers.load(directory / "peers.yaml")


@pytest.fixture
def tcp(tmp_path):
    return peers_at(tmp_path, f"127.0.0.1:{free_port()}")


@pytest.fixture
def unix():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield peers_at(Path(directory), "unix:odd %41?# name/0.sock")


async def echo(request, context):
    return request


async def mirror(requests, context):
    try:
        async for request in requests:
            yield request
    finally:
        print("stream ended", flush=True)


@contextlib.asynccontextmanager
async def serving(peers, bind=None):
    server = listen(peers, 0, bind)
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Mirror": grpc.stream_stream_rpc_method_handler(mirror),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    await server.start()
    try:
        yield
    finally:
        await server.stop(None)


async def call(channel, payload=b"hello"):
    async with channel:
        return await channel.unary_unary("/Test/Echo")(payload)


async def refusal(channel):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call(channel)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    return caught.value


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@on_a_loop
async def test_both_transports_carry_the_largest_message(tcp, unix):
    payload = bytes(MESSAGE_BYTES_MAX)
    for peers in (tcp, unix):
        async with serving(peers):
            assert await call(open_channel(peers, 0), payload) == payload
    assert not unix.state_dir.exists()


@on_a_loop
async def test_strangers_are_turned_away(tcp, tmp_path):
    ours, theirs = Credentials.load(tcp.state_dir), Credentials.load(tmp_path / "other")
    options = [("grpc.ssl_target_name_override", SERVER_NAME)]
    async with serving(tcp):
        await refusal(grpc.aio.insecure_channel(tcp.addresses[0]))
        # Each of these trusts the node, so it is the node that refuses.
        for identity in [(None, None), (theirs.key, theirs.certificate)]:
            tls = grpc.ssl_channel_credentials(ours.certificate, *identity)
            await refusal(grpc.aio.secure_channel(tcp.addresses[0], tls, options))
        tls = grpc.ssl_channel_credentials(ours.certificate, ours.key, ours.certificate)
        assert await call(grpc.aio.secure_channel(tcp.addresses[0], tls, options)) == b"hello"


@on_a_loop
async def test_wrong_credentials_are_told_from_a_node_that_is_down(tcp, tmp_path):
    stranger = peers_at(tmp_path / "other", tcp.addresses[0])
    down = await refusal(open_channel(tcp, 0))
    assert await diagnose_refusal(tcp, 0, down) is None
    async with serving(tcp):
        assert await diagnose_refusal(tcp, 0, down) is None  # It has just come back.
        verdict = await diagnose_refusal(stranger, 0, await refusal(open_channel(stranger, 0)))
    assert isinstance(verdict, AuthError)
    assert str(stranger.state_dir / FILE_NAME) in str(verdict)


def test_racing_first_uses_agree_on_one_private_file(tmp_path):
    start = threading.Barrier(8)

    def load(_):
        start.wait()
        return Credentials.load(tmp_path / "state")

    with ThreadPoolExecutor(8) as pool:
        (credentials,) = set(pool.map(load, range(8)))
    assert list(credentials.path.parent.iterdir()) == [credentials.path]
    assert stat.S_IMODE(credentials.path.stat().st_mode) == 0o600


def test_exposed_or_damaged_credentials_are_refused_and_kept(tmp_path):
    path = Credentials.load(tmp_path).path
    path.chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        Credentials.load(tmp_path)
    path.chmod(0o600)
    path.write_bytes(cut := path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match="damaged"):
        Credentials.load(tmp_path)
    assert path.read_bytes() == cut


@on_a_loop
async def test_a_taken_address_is_named_and_its_node_unharmed(tcp, unix):
    for peers in (tcp, unix):
        async with serving(peers):
            with pytest.raises(ConfigError, match="already in use") as caught:
                listen(peers, 0, None)
            assert peers.addresses[0] in str(caught.value)
            assert await call(open_channel(peers, 0)) == b"hello"


@on_a_loop
async def test_a_stale_socket_is_replaced_but_no_other_file(unix):
    path = unix.address(0).path
    path.parent.mkdir(mode=0o700)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    async with serving(unix):
        assert await call(open_channel(unix, 0)) == b"hello"
    path.write_text("precious")
    with pytest.raises(ConfigError, match="not a socket"):
        listen(unix, 0, None)
    assert path.read_text() == "precious"


@on_a_loop
async def test_a_socket_needs_a_private_directory(unix):
    directory = unix.address(0).path.parent
    directory.mkdir()
    directory.chmod(0o755)
    for end in (listen, open_channel):
        with pytest.raises(ConfigError, match="other users can enter"):
            end(unix, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
@pytest.mark.parametrize(
    ("host", "bind", "reachable"),
    [
        ("localhost", None, {"127.0.0.1"}),
        ("node0", None, {"127.0.0.1", "127.0.0.2"}),
        ("node0", "127.0.0.2", {"127.0.0.2"}),
    ],
)
@on_a_loop
async def test_which_interfaces_are_bound(tmp_path, host, bind, reachable):
    port = free_port()

    def accepts(ip):
        with socket.socket() as probe:
            return probe.connect_ex((ip, port)) == 0

    async with serving(peers_at(tmp_path, f"{host}:{port}"), bind):
        assert set(filter(accepts, ["127.0.0.1", "127.0.0.2"])) == reachable


@on_a_loop
async def test_a_proxy_is_ignored(tcp, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    async with serving(tcp):
        assert await call(open_channel(tcp, 0)) == b"hello"


async def hold_stream(peers):
    async with open_channel(peers, 0) as channel:
        stream = channel.stream_stream("/Test/Mirror")()
        await stream.write(b"open")
        print((await stream.read()).decode(), flush=True)
        try:
            await stream.read()
        except grpc.aio.AioRpcError as error:
            print(error.code().name, flush=True)


async def serve_forever(peers):
    def hold_gil():
        ctypes.PyDLL(None).sleep(7)
        print("released", flush=True)

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, hold_gil)
    async with serving(peers):
        print("serving", flush=True)
        await asyncio.Event().wait()


def test_a_frozen_peer_is_noticed_from_either_end_but_a_busy_one_is_kept(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(role, peers, greeting):
            code = f"from {__name__} import *; asyncio.run({role}(Peers.load(sys.argv[1])))"
            command = [sys.executable, "-c", code, peers.path]
            process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline() == greeting
            return process

        def pair():
            peers = peers_at(Path(tempfile.mkdtemp(dir=tmp_path)), f"127.0.0.1:{free_port()}")
            return start("serve_forever", peers, "serving\n"), start("hold_stream", peers, "open\n")

        (frozen_server, client), (server, frozen_client), (busy, patient) = pair(), pair(), pair()
        frozen_server.send_signal(signal.SIGSTOP)
        frozen_client.send_signal(signal.SIGSTOP)
        busy.send_signal(signal.SIGUSR1)
        assert client.stdout.readline() == "UNAVAILABLE\n"
        assert server.stdout.readline() == "stream ended\n"
        assert busy.stdout.readline() == "released\n"
        os.set_blocking(patient.stdout.fileno(), False)
        assert patient.stdout.buffer.read() is None
