import os
import signal
import subprocess
import sys

import psutil
import pytest

import nbpkg
from nbpkg.kernels.ops.group_points.backends import gather
from nbpkg.runtime.processes import LOOPBACK

pytestmark = pytest.mark.slow


def wrong_on_rank_1(features, indices):
    for connection in psutil.Process().net_connections() + psutil.Process().parent().net_connections():
        assert connection.laddr.ip.endswith(("127.0.0.1", "::1"))
    return gather(features, indices) + int(os.environ["RANK"])


def dies_on_rank_1(features, indices):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return gather(features, indices)


def sweep(function):
    named = f"{__name__}:{function.__name__}"
    return nbpkg.launch(
        "sweep", "group_points", "--implementation", named, "--grid", "C=1,2,3,4,5", processes=2, timeout=200
    )


def test_ranks_share_the_cases_and_merge_one_result():
    result = sweep(wrong_on_rank_1)
    assert result.table.C.tolist() == [1, 2, 3, 4, 5] and result.meta["ranks"] == 2
    assert result.table.status.tolist() == ["pass", "fail", "pass", "fail", "pass"]


def test_a_rank_that_dies_is_an_error_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(nbpkg.Error, match=r"Rank 1 .*SIGKILL"):
        sweep(dies_on_rank_1)
    assert set(psutil.Process().children(recursive=True)) <= before


LEAVING = """
import weakref, nbpkg
from nbpkg.runtime import ranks
init, store = ranks.distributed.init_process_group, ranks.distributed.HashStore()
ranks.distributed.init_process_group = lambda name: init(name, store=store, rank=0, world_size=1)
with ranks.init_job("cpu"):
    group = weakref.ref(ranks._side[0])
assert group() is not None and not ranks.distributed.is_initialized()
"""


def test_leaving_does_not_free_the_group_just_used_which_can_deadlock():
    environment = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    assert subprocess.run([sys.executable, "-c", LEAVING], env=environment, timeout=100).returncode == 0
