"""DTensor inputs, on gloo processes that talk over loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.isolated import LOOPBACK, run_python

PROCESS = """
import datetime, torch, torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo", "file://{store}", datetime.timedelta(seconds=120), {count}, {rank})
from tests.runtimes import dtensor_cases

dtensor_cases.run_all()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("count", [2, 4])
def test_on_several_processes(tmp_path, count):
    def run(rank):
        code = PROCESS.format(store=tmp_path / "store", count=count, rank=rank)
        return run_python(code, **LOOPBACK)

    with ThreadPoolExecutor(count) as pool:
        assert [output.count(" passed") for output in pool.map(run, range(count))] == [6] * count
