"""Accuracy on chips whose exp and log are rough, with errors of the size that JAX's own tests allow them put in."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from jax_kernels.backends import refined
from jax_kernels.target import CHIPS, Target
from tests.support.reference import check, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.default_stack

# Units in the last place, of log and of exp. v4's are those of v5e.
ERRORS = {"v5e": (4030, 61), "v5p": (62, 65), "v6e": (2, 1)}


def rough(function, units):
    """Off by the whole bound, up or down by a bit of the argument, except where the result is 0, 1 or not finite."""

    def call(x):
        exact = function(x)
        step = jnp.where(lax.bitcast_convert_type(x, jnp.int32) & 1 << 12, units, -units)
        moved = lax.bitcast_convert_type(lax.bitcast_convert_type(exact, jnp.int32) + step, jnp.float32)
        return jnp.where((jnp.abs(exact) > 1e-30) & (exact != 1) & jnp.isfinite(exact), moved, exact)

    return call


@pytest.fixture
def on_chip(request, monkeypatch):
    def target(name, **changes):
        log_units, exp_units = ERRORS[name]
        for function, units in (("log", log_units), ("exp", exp_units), ("exp2", exp_units)):
            monkeypatch.setattr(jnp, function, rough(getattr(jnp, function), units))
        chip = dataclasses.replace(CHIPS[name], name=request.node.name, **changes)  # so that it compiles anew
        return _transports.override_target(Target("cpu", chip))

    return target


def attend(dtype=torch.float32):
    q, kv = positions(128, 256)
    tensors = [*inputs(1, 1, 128, 256, 64, dtype=dtype), torch.tensor([0.5], dtype=dtype)]
    check(tensors, masks.causal().shift(100), kv <= q + 100, backend="pallas_tpu")


@pytest.mark.parametrize("chip", ERRORS)
def test_float32_keeps_its_accuracy(on_chip, chip):
    with on_chip(chip):
        attend()


def test_bfloat16_keeps_its_accuracy_and_that_of_lse(on_chip):
    with on_chip("v5e"):
        attend(torch.bfloat16)


def test_the_errors_put_in_would_show_unrefined(on_chip):
    with on_chip("v5e", has_rough_functions=False), pytest.raises(AssertionError, match="is off by"):
        attend()


def test_exp_is_within_a_few_units_and_exact_at_its_ends():
    x = np.linspace(-1, 0, 100_001, dtype=np.float32)
    assert np.abs(refined.exp(jnp.asarray(x)) / np.exp(x.astype(np.float64)) - 1).max() < 3 * np.finfo(np.float32).eps
    ends = jnp.array([0, -90, np.finfo(np.float32).min, -np.inf, np.nan], jnp.float32)
    np.testing.assert_array_equal(refined.exp(ends), [1, 0, 0, 0, np.nan])
