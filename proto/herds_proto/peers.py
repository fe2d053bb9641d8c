"""The peers file: the one description of a cluster that its nodes and clients share.

The file is read as a tree of plain strings, so YAML's guesses (`10:30` as 630, `no` as false, the
last of two equal keys) never apply, and each complaint can name its line.
"""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from herds_proto.address import Address, TcpAddress, parse_address
from herds_proto.errors import ConfigError

NODE_TIMEOUT_DEFAULT = 60.0

_KEYS = ("peers", "copies", "node_timeout", "share_files", "one_host")
_EXAMPLE = "as in\n  peers:\n    - node0:7400\n    - node1:7400"
_UNQUOTED_IPV6 = re.compile(r"""(?<!["'])\[[0-9a-fA-F.]*:[\w:.%]*\](?::\d+)?""")


@dataclass(frozen=True)
class Peers:
    path: Path
    addresses: tuple[str, ...]  # By rank: `host:port`, `[ipv6]:port` or `unix:PATH`.
    copies: int  # How many nodes hold each journal.
    node_timeout: float = NODE_TIMEOUT_DEFAULT  # Seconds a caller waits for a node to come back.
    share_files: bool = True  # Whether processes on one host map the same large values.
    one_host: bool = False  # Whether the nodes are containers on one machine, whatever their names.

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Peers:
        """Read and check a peers file; whatever is wrong with it raises ConfigError."""
        path = Path(path).absolute()
        try:
            fields = _fields(path.read_bytes())
            addresses = _addresses(fields["peers"], path.parent)
            copies = _copies(fields.get("copies"), len(addresses))
            node_timeout = _node_timeout(fields.get("node_timeout"))
            share_files = _flag(fields, "share_files", default=True)
            one_host = _flag(fields, "one_host", default=False)
            return cls(path, addresses, copies, node_timeout, share_files, one_host)
        except OSError as error:
            raise ConfigError(f"cannot read the peers file {path}: {error.strerror}") from None
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None

    @property
    def state_dir(self) -> Path:
        """Where the credentials live and, by default, the data."""
        return self.path.parent / ".herds"

    def address(self, rank: int) -> Address:
        if not 0 <= rank < len(self.addresses):
            last = len(self.addresses) - 1
            raise ConfigError(f"there is no rank {rank}: {self.path} lists ranks 0 to {last}")
        return parse_address(self.addresses[rank])

    def nodes_on_host(self, rank: int) -> int:
        """How many ranks, this one included, the file places on this rank's machine."""
        return len(self._ranks_beside(rank))

    def local_rank(self, rank: int) -> int:
        """How many lower ranks the file places on this rank's machine."""
        return self._ranks_beside(rank).index(rank)

    def _ranks_beside(self, rank: int) -> list[int]:
        machine, ranks = self.address(rank).machine, range(len(self.addresses))
        return [other for other in ranks if self.one_host or self.address(other).machine == machine]


def _complaint(node: yaml.Node, text: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {text}")


def _fields(content: bytes) -> dict[str, yaml.Node]:
    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain_syntax(error)) from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"not UTF-8 text at offset {error.position}: {error.reason}") from None
    fields: dict[str, yaml.Node] = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        name = _scalar(key, "a key")
        if name not in _KEYS:
            raise _complaint(key, f"unknown key {name!r}; the keys are {', '.join(_KEYS)}")
        if name in fields:
            raise _complaint(key, f"the key {name!r} appears twice")
        fields[name] = value
    if "peers" not in fields:
        raise ValueError(f"there is no 'peers' key; list the nodes {_EXAMPLE}")
    return fields


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    # The scanner notices a bad key only on the line after it.
    scanning = isinstance(error, yaml.scanner.ScannerError)
    mark = (scanning and error.context_mark) or error.problem_mark
    assert mark is not None
    line = (mark.get_snippet(indent=0, max_length=1000) or "").partition("\n")[0]
    if bare := _UNQUOTED_IPV6.search(line):
        return f'line {mark.line + 1}: an IPv6 address needs quotes: "{bare[0]}"'
    cause = ", ".join(filter(None, (error.context, error.problem)))
    return f"line {mark.line + 1}: not valid YAML in {line!a}: {cause}"


def _scalar(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _complaint(node, f"{what} must be a single value, not a list or a mapping")
    return str(node.value).strip()


def _addresses(listing: yaml.Node, directory: Path) -> tuple[str, ...]:
    if not (isinstance(listing, yaml.SequenceNode) and listing.value):
        raise _complaint(listing, f"'peers' must list at least one address, {_EXAMPLE}")
    ranks: dict[Address, int] = {}
    for rank, node in enumerate(listing.value):
        if not isinstance(node, yaml.ScalarNode):
            raise _complaint(
                node,
                f"rank {rank} must be one host:port, with no space after the colon; "
                'an IPv6 address needs quotes, as in "[::1]:7400"',
            )
        text = node.value.strip()
        try:
            address = parse_address(text, directory)
        except ValueError as error:
            raise _complaint(node, f"rank {rank} has the bad address {text!r}: {error}") from None
        if isinstance(address, TcpAddress) and address.ip and address.ip.is_unspecified:
            raise _complaint(node, f"nobody can reach rank {rank} at {text}; that is for --bind")
        if ranks.setdefault(address, rank) != rank:
            raise _complaint(node, f"duplicate address {text}: ranks {ranks[address]} and {rank}")
    return tuple(map(str, ranks))


def _copies(node: yaml.Node | None, node_count: int) -> int:
    if node is None:
        return min(2, node_count)
    text = _scalar(node, "copies")
    if text not in ("1", "2"):
        raise _complaint(node, f"copies must be 1 or 2, not {text!r}")
    if int(text) > node_count:
        raise _complaint(node, f"copies is {text}, but 'peers' lists only one node")
    return int(text)


def _flag(fields: dict[str, yaml.Node], name: str, *, default: bool) -> bool:
    if (node := fields.get(name)) is None:
        return default
    text = _scalar(node, name)
    if text.lower() not in ("true", "false"):
        raise _complaint(node, f"{name} must be true or false, not {text!r}")
    return text.lower() == "true"


def _node_timeout(node: yaml.Node | None) -> float:
    if node is None:
        return NODE_TIMEOUT_DEFAULT
    text = _scalar(node, "node_timeout")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise _complaint(node, f"node_timeout must be a positive number of seconds, not {text!r}")
    return seconds
