"""Takes a data directory for one process."""

from __future__ import annotations

import contextlib
import fcntl
import os

from herds_proto.errors import ConfigError
from herds_proto.peers import Peers
from herds_server.storage.disk import OsDisk
from herds_server.storage.journal import require_identity


def take_directory(own: OsDisk, copy: OsDisk, rank: int, peers: Peers, *, scratch: bool) -> int:
    """Make and lock it, unless it is another rank's. Closing the descriptor gives it up."""
    path, npes = own.path, len(peers.addresses)
    with contextlib.ExitStack() as cleanup:
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            # NFS locks only files that are open for writing; a directory's lock stays on its host.
            lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.chmod(0o700)
            require_identity(own, rank, npes)
            require_identity(copy, (rank - 1) % npes, npes)
            if peers.copies > 1:
                copy.path.mkdir(0o700, exist_ok=True)
            if not scratch:  # A directory's name lives in its parent.
                for parent in (path, *path.parents):
                    with contextlib.suppress(OSError):  # Not ours, and so not new.
                        OsDisk(parent).sync()
        except BlockingIOError:
            raise ConfigError(
                f"the data directory {path} is in use by another process; "
                f"is rank {rank} running already?"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot use the data directory {path}: {error}") from None
        cleanup.pop_all()
    return lock
