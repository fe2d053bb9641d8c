import pytest

from herds_proto.errors import ConfigError
from herds_proto.peers import Peers
from herds_proto.sizes import parse_bytes

CLEAN = "peers:\n  - node0:7400\n  - node1:7400\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "peers.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Peers.load(path)

    return load


def test_defaults(load, tmp_path):
    peers = load(CLEAN)
    assert peers == Peers(tmp_path / "peers.yaml", ("node0:7400", "node1:7400"), 2, 60.0)
    assert peers.state_dir == tmp_path / ".herds"
    assert load("peers: [node0:7400]").copies == 1


def test_optional_keys(load):
    peers = load(CLEAN + "copies: 1\nnode_timeout: 2.5\n")
    assert (peers.copies, peers.node_timeout) == (1, 2.5)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "---\n# Two nodes.\npeers:  # by rank\n- NODE0:7400  \n\n- 'node1:7400'\n",
        '{"peers": ["node0:7400", "node1:7400"]}',
    ],
)
def test_other_ways_to_save_the_same_file(load, content):
    assert load(content) == load(CLEAN)


def test_address_forms(load, tmp_path):
    peers = load('peers: ["[2001:DB8:0::1]:1", "[::1]:22", "localhost:59", "unix:run/0.sock"]')
    assert peers.addresses == (
        "[2001:db8::1]:1",
        "[::1]:22",
        "127.0.0.1:59",
        f"unix:{tmp_path}/run/0.sock",
    )
    assert [peers.nodes_on_host(rank) for rank in range(4)] == [1, 3, 3, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no 'peers' key"),
        ("- node0:7400", "no 'peers' key"),
        ("peers:", "at least one address"),
        ("peers: []", "at least one address"),
        ("peers:\n  -node0:7400", "at least one address"),
        ("peers:\n\t- node0:7400", "line 2: not valid YAML"),
        ("peers:\n  - node0:7400\n    node1:7400", "bad address 'node0:7400 node1:7400'"),
        (CLEAN + "copies:\xa01\n", r"line 4: not valid YAML in 'copies:\\xa01'"),
        (CLEAN + "---\n" + CLEAN, "single document"),
        (CLEAN + CLEAN, "line 4: the key 'peers' appears twice"),
        (CLEAN + "copy: 1", "line 4: unknown key 'copy'"),
        (CLEAN + "  - Node0:07400", "line 4: duplicate address .* ranks 0 and 2"),
        ("peers: [localhost:1, 127.0.0.1:1]", "duplicate address"),
        ("peers: [unix:a, unix:./a]", "duplicate address"),
        (CLEAN + "  -\n", "rank 2 has the bad address ''"),
        ("peers: [node0]", "no port"),
        ("peers: [node0:0]", "port must be"),
        ("peers: [node0:65536]", "port must be"),
        ("peers: [node0:http]", "port must be"),
        ("peers: [10:30]", "'10' is neither a host name nor an IP address"),
        ("peers: [10.0.0.256:7400]", "neither a host name nor an IP address"),
        ("peers: [0.0.0.0:7400]", "--bind"),
        ("peers: [http://node0:7400]", "no scheme"),
        ("peers:\n  - node0: 7400", "no space after the colon"),
        ("peers:\n  - [::1]:7400", "IPv6 address needs quotes"),
        ("peers:\n  - [fe80::1]:7400\n  - [fe80::2]:7400", "IPv6 address needs quotes"),
        ("peers:\n  - 2001:db8::1:7400", "IPv6 address needs brackets"),
        ("peers: [node0\u200b:7400]", "invisible character"),
        (f"peers: [unix:/{'x' * 200}]", "longer than 103 bytes"),
        (CLEAN + "copies: 3", "copies must be 1 or 2"),
        (CLEAN + "copies: yes", "copies must be 1 or 2"),
        (CLEAN + "copies: [1]", "single value"),
        ("peers: [node0:7400]\ncopies: 2", "only one node"),
        (CLEAN + "node_timeout: 1:30", "number of seconds, not '1:30'"),
        (CLEAN + "node_timeout: -1", "number of seconds"),
        (CLEAN + "node_timeout: nan", "number of seconds"),
        (b"# n\xe9ud\n" + CLEAN.encode(), "not UTF-8"),
    ],
)
def test_a_broken_file_names_its_cause(load, content, cause):
    with pytest.raises(ConfigError, match=f"peers.yaml: .*{cause}"):
        load(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        Peers.load(tmp_path / "absent.yaml")


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_out_of_range(load, rank):
    with pytest.raises(ConfigError, match=f"no rank {rank}: .* ranks 0 to 1"):
        load(CLEAN).address(rank)


@pytest.mark.parametrize(
    ("size", "count"),
    [("8GiB", 8 << 30), ("512Mi", 512 << 20), ("1.5 gb", 1_500_000_000), ("7B", 7), (4096, 4096)],
)
def test_sizes(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize("size", ["", "GiB", "0", "-1GiB", "1,5GB", "8 gigs", True])
def test_bad_sizes(size):
    with pytest.raises(ValueError, match="not a positive size"):
        parse_bytes(size)
