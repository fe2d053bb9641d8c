"""HERDS: the cluster that `$HERDS_PEERS` names."""

import herds
from benchmarks.systems.with_herds import suite

if __name__ == "__main__":
    with herds.connect() as cluster:
        suite.run(cluster)
