"""How the CPUs are divided between workers and tokenizers."""

import pytest

from rayft import InputError
from rayft.cluster.budget import size_pool
from rayft.cluster.connection import Cluster
from rayft.data.placement import PoolSize


@pytest.mark.parametrize(
    ("cluster", "workers", "asked", "pool", "warned"),
    [
        (Cluster("", 2), 2, 2, PoolSize(1, 1, cpus_each=0), True),
        (Cluster("", 4), 2, 8, PoolSize(2, 2), True),
        (Cluster("", 10, cores=2), 2, 2, PoolSize(2, 2), False),
        (Cluster("", 64), 8, None, PoolSize(1, 8), False),
    ],
)
def test_tokenizers_leave_the_workers_their_cpus(cluster, workers, asked, pool, warned):
    size, warnings = size_pool(cluster, workers, workers == 8, asked)
    assert (size, bool(warnings)) == (pool, warned)


@pytest.mark.parametrize("cluster", [Cluster("", 2), Cluster("", 10, cores=2)])
def test_too_many_workers_are_refused_with_the_sums(cluster):
    with pytest.raises(InputError, match=r"64 workers.*2\b.*Lower --num_workers"):
        size_pool(cluster, 64, False, None)
