"""The tests' one window on a mask's inside, as the planner gets it; and how often JAX compiles."""

import jax
import torch

from jax_kernels.plan.inspection import Question
from torch_bsattn._mask.operands import Sizes

_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: _compiles.append(event) if event.endswith("/backend_compile_duration") else None
)


def jax_compiles():
    return len(_compiles)


def lowered(mask, sizes, device="cpu"):
    """(its source, its tables), as a call of these sizes hands them to the kernels."""
    return mask._lowered(Sizes(*sizes), torch.device(device))


def moved(mask, move):
    return mask._moved(move)


def expression(mask, sizes, convert=lambda table: table):
    """(its expression, its scope). With NumPy's tables the host does all the planning, with no compile."""
    source, tables = lowered(mask, sizes)
    return Question(source, *sizes).read([convert(table.numpy()) for table in tables])
