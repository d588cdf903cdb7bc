"""The way down: addresses, the backends' interface, and the merge of partial results."""

import inspect
import itertools
import traceback
from pathlib import Path

import pytest
import torch

import torch_bsattn as bsa
from jax_kernels import addressing, attention, backends
from jax_kernels.backends.xla import attention as xla
from jax_kernels.compose import lists
from jax_kernels.target import Target
from tests.support.reference import assert_as_accurate, dense_attention, inputs, positions
from torch_bsattn import _transports, masks

pytestmark = pytest.mark.newest_stack

CIRCULAR = '''
"""Keys in a circular buffer of [B, Hkv, Lkv, width]. The table, [B, 1], has the slot of each example's first."""

from jax_kernels.addressing import Address
from jax_kernels.arrays import element


class Circular(Address):
    def __init__(self, array, table):
        self.shape, self._first = array.shape[:3], table

    def rows(self, heads, slots):
        _, count, length = self.shape
        return heads * length + (slots + element(self._first, heads // count, 0)) % length
'''


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu"])
def test_a_new_kind_of_address_is_one_new_file(backend, tmp_path, monkeypatch):
    (tmp_path / "circular.py").write_text(CIRCULAR)
    monkeypatch.setattr(addressing, "__path__", [*addressing.__path__, str(tmp_path)])
    (query, key, value), first = inputs(2, 2, 128, 128), torch.tensor([[5], [100]], dtype=torch.int32)
    stored = [torch.stack([x.roll(int(n), 1) for x, n in zip(both, first, strict=True)]) for both in (key, value)]
    options = attention.Options("query key value pages", masks.causal()._source, backend=backend, address="circular")

    out = _transports.call(attention.forward, options, [query, *stored, first])[0]

    q, kv = positions(128)
    exact, plain = (
        dense_attention(query.to(t), key.to(t), value.to(t), allowed=kv <= q)[0] for t in (float, out.dtype)
    )
    assert_as_accurate("out", out, exact, plain, out.dtype)


def test_keys_that_a_projection_left_are_read_where_they_lie(monkeypatch):
    query, key, value = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(2, 2, 128, 128))
    given, call = [], _transports.call
    monkeypatch.setattr(_transports, "call", lambda *args: given.extend(args[2][1:3]) or call(*args))
    out = bsa.block_sparse_attention(query, key, value, is_causal=True)
    assert [(x.data_ptr(), x.is_contiguous()) for x in given] == [(key.data_ptr(), True), (value.data_ptr(), True)]
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True))


@pytest.mark.parametrize("name", list(backends.BACKENDS))
def test_each_backend_has_the_protocols_functions(name):
    for module, protocol in (
        (backends.attention(name), backends.Kernels),
        (backends.matmuls(name, Target("cpu")), backends.Matmuls),
    ):
        assert isinstance(module, protocol)
        for method, declared in inspect.getmembers(protocol, inspect.isfunction):
            if method[0] != "_":
                wanted = list(inspect.signature(declared).parameters)[1:]
                assert list(inspect.signature(getattr(module, method)).parameters) == wanted


def test_a_call_reaches_its_kernel_without_returning_to_a_file(monkeypatch):
    stacks, forward = [], xla.forward
    monkeypatch.setattr(xla, "forward", lambda *args: stacks.append(traceback.extract_stack()) or forward(*args))
    bsa.BlockSparseAttention(masks.sliding_window(left=77))(*inputs(1, 1, 24, 24))
    packages = [Path(package.__file__).parent for package in (bsa, attention)]
    ours = [frame.filename for frame in stacks[0] if any(map(Path(frame.filename).is_relative_to, packages))]
    visits = [name for name, _ in itertools.groupby(ours)]
    assert len(visits) > 8
    assert len(visits) == len(set(visits)), visits


def test_partial_results_are_merged_in_float32(monkeypatch):
    dtypes, merged, choice = [], lists.merged, lists._choices
    monkeypatch.setattr(lists, "_choices", lambda *args: (x._replace(cost=0) for x in choice(*args)))
    monkeypatch.setattr(lists, "merged", lambda terms, *x: dtypes.extend(y.out.dtype for y in x) or merged(terms, *x))
    mask = masks.from_block_indices(torch.randint(8, (128, 2)), (1, 16)) | masks.sliding_window(left=3)
    assert bsa.block_sparse_attention(*inputs(1, 1, 128, 128, dtype=torch.bfloat16), mask).dtype == torch.bfloat16
    assert dtypes == ["float32", "float32"]
