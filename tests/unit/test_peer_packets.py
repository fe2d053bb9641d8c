"""A node gathers its kernels' definitions for a peer that has yet to apply the last ones."""

from types import SimpleNamespace

from herds_proto.keys import pack
from herds_proto.link.window import Receipt
from herds_proto.ops import Put
from herds_proto.values import Codec, FileStore
from herds_server.core.peer import Peer
from herds_server.core.shard import Shard


def test_one_packet_of_definitions_is_in_flight():
    wakes = []
    peer = Peer(1, Shard(0, []), None, None, Codec(FileStore(None)))
    peer.transport = SimpleNamespace(wake=lambda: wakes.append(None))

    def sent_after(*indices):
        for index in indices:
            peer.deliver(pack((0, "a", index, 0)), [Put(pack((1, "a", index, 1)), 0)], id)
        return [batch.sequence for batch in peer.take()[0] if batch.sequence]

    assert [sent_after(1), sent_after(2), sent_after(3)] == [[1], [], []]
    wakes.clear()
    peer.receive(Receipt(applied=1, durable=0, replies=b""))
    assert wakes
    assert [sent_after(), sent_after(4)] == [[2, 3], []]
