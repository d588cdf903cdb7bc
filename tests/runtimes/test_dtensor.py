"""DTensor inputs, on gloo processes that talk over loopback."""

from importlib.util import find_spec

import pytest

from tests.support.isolated import LOOPBACK, run_python

PROCESSES = """
import pytest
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
    """Each process compiles its own shard's kernels, so only the stack that compiles faster takes four."""
    count = 4 if find_spec("torch_xla") else 2
    output = run_python(PROCESSES.format(store=tmp_path / "store", count=count), **LOOPBACK)
    assert output.count(" passed") == 7 * count
