"""`herds-node` processes over TCP and mutual TLS: starting, stopping, strangers and garbage."""

import json
import random
import select
import shutil
import socket
import subprocess

import grpc
import msgspec
import numpy as np
import pytest

import herds
from herds_proto import ops
from herds_proto.keys import pack
from herds_proto.link.channels import MESSAGE_BYTES_MAX
from herds_proto.link.stream import PYTHON
from herds_proto.link.window import PROTOCOL
from herds_proto.v1 import link_pb2, store_pb2
from herds_proto.v1.store_pb2_grpc import StoreStub
from tests.cluster.nodes import Nodes
from tests.cluster.signals import Gate, eventually
from tests.cluster.wire import open_channel

KEPT = [("kept", pe, 0) for pe in range(2)]


@pytest.fixture(scope="module")
def shared_nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("tcp"), 2) as nodes, nodes.start().connect() as client:
        for key in KEPT:
            client.put(key, "kept")
        client.flush()
        yield nodes, client


@pytest.fixture
def nodes(shared_nodes, ns):
    """Running nodes, which must come out of the test unharmed."""
    nodes, client = shared_nodes
    yield nodes
    assert client.fetch(client.transform((ns, 0, "after"), max, KEPT), timeout=20) == "kept"
    client.flush()
    assert [status.epoch for status in client.status()] == [1, 1]


def test_nodes_and_clients_start_in_any_order_and_stop_on_sigterm(tmp_path):
    with Nodes(tmp_path, 3) as nodes:
        with herds.connect(nodes.peers_file) as cluster, Gate(tmp_path) as gate:
            total = cluster.transform(("sum", 0, 0), np.add, [("x", 1, 0), ("x", 2, 0)])
            cluster.put(("x", 1, 0), np.arange(10**6))
            cluster.put(("x", 2, 0), 1)
            for rank in (2, 0):
                nodes.start(rank)
                eventually(nodes.data_dir(rank).exists)
            nodes.start(1)
            assert np.array_equal(cluster.fetch(total), np.arange(10**6) + 1)
            assert cluster.run(lambda ctx: ctx.allreduce(ctx.pe)) == [3] * 3
            cluster.transfer_to_remote(cluster.transform(("busy", 0, 0), gate.hold), 1)
            cluster.flush()
            gate.arrivals.wait()
            assert nodes.terminate() == [0, 0, 0]
        assert not any("Traceback" in nodes.log(rank) for rank in range(3))


def test_a_value_larger_than_a_message_crosses_every_link(nodes, ns):
    array = np.arange(MESSAGE_BYTES_MAX // 8 + 1)
    with herds.connect(nodes.peers_file) as cluster:
        out = cluster.transform((ns, 1, 0), np.negative, [cluster.put((ns, 0, 0), array)])
        assert np.array_equal(cluster.fetch(out), -array)
        part = array[: 10**6]
        assert cluster.run(lambda ctx, x: int(x[-1] + part[-1]), part + 1) == [2 * 10**6 - 1] * 2
        cluster.drop(ns)


def copy_of_peers(nodes, directory, text=None, *, credentials=True):
    path = directory / "peers.yaml"
    path.write_bytes((text or nodes.peers_file.read_text()).encode())
    if credentials:
        (directory / ".herds").mkdir()
        shutil.copy(nodes.credentials, directory / ".herds")
    return path


def test_wrong_credentials_are_named(nodes, ns, tmp_path):
    peers_file = copy_of_peers(nodes, tmp_path, credentials=False)
    with pytest.raises(herds.AuthError, match=f"PE 1 at .* other credentials than {tmp_path}"):
        with herds.connect(peers_file) as stranger:
            stranger.fetch(stranger.put((ns, 1, 0), 1))


def test_no_credentials_get_no_answer(nodes):
    plain = grpc.insecure_channel(nodes.addresses[0], [("grpc.enable_http_proxy", 0)])
    for channel in (plain, open_channel(nodes, 0, identity=False)):
        with channel:
            call = StoreStub(channel).Fetch.future(
                store_pb2.FetchRequest(key={"namespace": "kept"})
            )
            assert call.code() == grpc.StatusCode.UNAVAILABLE


def test_a_peers_file_saved_on_windows(nodes, tmp_path):
    text = "\ufeffpeers:\r\n" + "".join(f"  - {address} \r\n" for address in nodes.addresses)
    with herds.connect(copy_of_peers(nodes, tmp_path, text)) as cluster:
        assert cluster.fetch(KEPT) == ["kept"] * 2


@pytest.mark.parametrize("ranks", [[1, 0], [0]], ids=["swapped", "shortened"])
def test_an_inconsistent_peers_file_is_named(nodes, tmp_path, ranks):
    text = json.dumps({"peers": [nodes.addresses[rank] for rank in ranks]})
    with pytest.raises(herds.ConfigError, match="peers files of the caller and the node differ"):
        with herds.connect(copy_of_peers(nodes, tmp_path, text)) as cluster:
            cluster.fetch(cluster.put(KEPT[0], "overwritten"))


def test_a_second_node_on_a_port_or_a_data_directory_exits(nodes, tmp_path):
    with Nodes(tmp_path, 1) as spare:
        for option, cause in [
            (f"--data-dir={tmp_path}", "address is already in use"),
            (f"--bind={spare.addresses[0]}", str(nodes.data_dir(0))),
        ]:
            second = subprocess.run([*nodes.command(0), option], capture_output=True, text=True)
            assert second.returncode == 2
            assert cause in second.stderr
            assert "Traceback" not in second.stderr


def test_a_proxy_sees_nothing(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with Nodes(tmp_path, 2) as nodes, nodes.start().connect() as cluster:
            assert cluster.fetch(cluster.transfer_to_remote(cluster.put((0, 0, 0), 7), 1)) == 7
        assert not select.select([proxy], [], [], 0)[0]


def converse(nodes, *messages):
    """Greet rank 0, send raw messages, and return the rejection or status that ends the stream."""
    greeting = {"protocol": PROTOCOL, "python": PYTHON, "npes": 2, "sender": random.randbytes(16)}
    first = link_pb2.OpenRequest(greeting=greeting).SerializeToString()
    with open_channel(nodes, 0) as channel:
        call = channel.stream_stream("/herds.v1.Link/Open")(iter([first, *messages]), timeout=20)
        try:
            return "".join(link_pb2.OpenResponse.FromString(m).rejection.message for m in call)
        except grpc.RpcError as error:
            return error.details()


def batch(sequence, operations):
    encoded = operations if isinstance(operations, bytes) else msgspec.msgpack.encode(operations)
    request = link_pb2.OpenRequest(batches=[{"sequence": sequence, "operations": encoded}])
    return request.SerializeToString()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"\xff" * 100, "malformed message"),
        (lambda: batch(1, b"\xc1 garbage"), "malformed batch"),
        (lambda: batch(0, [[999]]), "malformed batch"),
        (lambda: batch(1, [[1, "not an address", 1]]), "malformed batch"),
        (lambda: batch(1, b"\x91" * 100_000), "malformed batch"),
        (lambda: batch(1, b"\0" * (MESSAGE_BYTES_MAX + 1)), "larger than max"),
    ],
    ids=["protobuf", "msgpack", "operation", "field", "nesting", "size"],
)
def test_garbage_on_a_stream_is_named(nodes, make, cause):
    assert cause in converse(nodes, make())


def test_damaged_batches_harm_nothing(nodes):
    address = pack((0, "damaged", 0, 0))
    intact = [
        (1, [ops.Put(address, 1.5), ops.Transform(pack((0, "damaged", 1, 0)), 1, (address,))]),
        (0, [ops.Fetch(1, [address], False), ops.Inspect(2, [address]), ops.Survey(3, [1], True)]),
        (0, [ops.Settle(1, [address]), ops.Pull([address]), ops.ListKeys(2, None, b"")]),
    ]
    rng = random.Random(1)
    for _ in range(60):
        messages = []
        for sequence, operations in intact:
            encoded = bytearray(msgspec.msgpack.encode(operations))
            if rng.random() < 0.5:
                encoded[rng.randrange(len(encoded))] = rng.randrange(256)
            messages.append(batch(sequence, bytes(encoded)))
        assert "Traceback" not in converse(nodes, *messages)
    with herds.connect(nodes.peers_file) as cluster:
        assert set(KEPT) <= {ref.key for ref in cluster.keys()}


def test_bytes_that_are_not_tls_harm_nothing(nodes):
    host, port = nodes.addresses[0].split(":")
    with socket.create_connection((host, port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert not connection.makefile("rb").read().startswith(b"HTTP")
