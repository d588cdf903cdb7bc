"""DTensor inputs, on gloo processes that talk over loopback."""

import pytest

from tests.support.isolated import LOOPBACK, run_python

PROCESSES = """
import datetime, pytest, torch, torch.distributed as dist, torch.distributed.tensor.debug
import torch_bsattn  # once, for all the processes

def process(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", "file://{store}", datetime.timedelta(seconds=300), {count}, rank)
    from tests.runtimes import dtensor_cases

    dtensor_cases.run_all()
    dist.barrier()
    dist.destroy_process_group()

torch.multiprocessing.start_processes(process, nprocs={count}, start_method="fork")
"""


@pytest.mark.newest_stack
def test_on_several_processes(tmp_path):
    count = 4
    output = run_python(PROCESSES.format(store=tmp_path / "store", count=count), **LOOPBACK)
    assert output.count(" passed") == 12 * count
