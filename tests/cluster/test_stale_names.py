"""A host name may for a while lead to the wrong rank, as when containers trade IP addresses."""

import contextlib
import json
import select
import socket
import socketserver
import threading

import pytest

import herds
from herds_proto.address import parse_address
from tests.cluster.nodes import Nodes
from tests.cluster.signals import eventually


class Name(socketserver.ThreadingTCPServer):
    """Each connection stays with the node at which the name pointed when it was made."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"node.localhost:{self.server_address[1]}"
        self.target = target
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def finish_request(self, caller, _):
        target = parse_address(self.target)
        with contextlib.suppress(OSError):
            with socket.create_connection((target.host, target.port)) as node:
                ends = {caller: node, node: caller}
                while data := (source := select.select(ends, [], [])[0][0]).recv(1 << 16):
                    ends[source].sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_a_stale_name_is_looked_up_until_it_is_right(tmp_path):
    with Nodes(tmp_path, 3) as nodes, Name(nodes.addresses[2]) as name:
        stale = tmp_path / "stale.yaml"
        stale.write_text(json.dumps({"peers": [nodes.addresses[0], name.address, name.target]}))
        command = nodes.command
        nodes.command = lambda rank: command(rank) + [f"--peers={stale}"] * (rank == 0)
        nodes.start()
        eventually(lambda: "holds the copy of rank 1" in nodes.log(0))
        with herds.connect(stale, node_timeout=0.1) as client:
            with pytest.raises(herds.ConfigError, match="PE 1 of 3 leads to PE 2"):
                client.contains(("a", 1, 0))

        with herds.connect(stale) as client:
            with pytest.raises(herds.Timeout):
                client.fetch(client.put(("a", 1, 0), -1), timeout=0.3)
            name.target = nodes.addresses[1]
            assert client.fetch(client.transform(("b", 0, 0), abs, [("a", 1, 0)])) == 1
