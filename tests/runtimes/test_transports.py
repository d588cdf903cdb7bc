"""What every transport promises of `call`, and each one's own traps."""

import concurrent.futures
import re
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src import config
from jax.experimental.pallas import tpu as pltpu

import torch_bsattn as bsa
from jax_kernels.target import CHIPS, UNKNOWN_CHIP, Target
from tests.support import toy_kernels
from tests.support.isolated import run_python
from torch_bsattn import _transports, masks
from torch_bsattn._transports import cuda, dlpack, libtpu, signature


def identity(static, target, *arrays):
    return arrays + arrays[:1]


def scaled(factor, target, x):
    return (x * factor,)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2),
    "sliced": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "misaligned": misaligned,
    "negative bit": torch._neg_view,
    "permuted axis of one": lambda x: x[:1].permute(1, 0, 2),
    "requires grad": lambda x: x.requires_grad_(),
    "scalar": lambda x: x[1, 1, 1],
    "empty": lambda x: x[:, :0],
}


def test_every_dtype_makes_the_round_trip(device):
    originals = [torch.arange(6).to(dtype) for dtype in signature.JAX_DTYPES]
    results = _transports.call(identity, None, [x.to(device) for x in originals])
    torch.testing.assert_close([x.cpu() for x in results], originals + originals[:1], rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_keeps_its_values(layout):
    tensor = LAYOUTS[layout](torch.randn(4, 4, 4))
    assert torch.equal(_transports.call(scaled, 2, [tensor])[0], tensor * 2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_64_bits_are_refused_not_narrowed(device, dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        _transports.call(identity, None, [torch.ones(2, dtype=dtype).to(device)])


def test_results_alias_neither_inputs_nor_each_other(device):
    x = torch.ones(64).to(device)
    first, second = _transports.call(identity, None, [x])
    first += 1
    x += 2
    assert [t[0].item() for t in (x, first, second)] == [3, 2, 1]


def test_an_input_may_be_changed_as_soon_as_the_call_returns(device):
    def slow(static, target, x):
        return (jax.lax.fori_loop(0, 20, lambda _, y: y @ x / 256, x),)

    for _ in range(5):
        x = torch.ones(256, 256).to(device)
        (result,) = _transports.call(slow, None, [x])
        x.zero_()
        assert (result.cpu() == 1).all()


def test_errors_of_the_function_arrive_as_they_are(device):
    error = ValueError("past the limit")

    def refuse(static, target, x):
        raise error

    with pytest.raises(ValueError, match="past the limit") as caught:
        _transports.call(refuse, None, [torch.ones(1).to(device)])
    assert caught.value is error


def test_devices_that_differ_or_have_no_transport_are_refused():
    with pytest.raises(ValueError, match="cpu and on meta"):
        _transports.call(identity, None, [torch.ones(1), torch.ones(1, device="meta")])
    with pytest.raises(ValueError, match=r"mps are not supported.*cpu"):
        _transports.check_device(torch.device("mps"))


def test_the_users_jax_options_change_nothing_and_are_left_alone(device):
    def sensitive(static, target, x):
        precision = jax.make_jaxpr(jnp.dot)(x[0], x[0]).eqns[0].params["precision"]
        return x + np.arange(2), jnp.full((), precision is None), x / 0 * 0

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    with (
        config.enable_x64(True),
        jax.default_matmul_precision("bfloat16"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.transfer_guard("disallow"),
        jax.set_mesh(mesh),
    ):
        before = config.trace_context()
        shifted, default_precision, nan = _transports.call(sensitive, None, [torch.ones(1, 2).to(device)])
        assert config.trace_context() == before
    assert (shifted.dtype, shifted.tolist()) == (torch.float32, [[1, 2]])
    assert default_precision.item()
    assert nan.cpu().isnan().all()


def test_calls_from_many_threads(device):
    def work(factor):
        x = torch.ones(8).to(device)
        return [_transports.call(scaled, factor % 3 + 4, [x])[0].cpu()[0].item() for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [[factor % 3 + 4] * 10 for factor in range(6)]


def test_a_function_is_traced_once_for_each_target_and_shape(device):
    traced = []

    def record(static, target, x):
        traced.append((target.chip.name, x.shape))
        return (x,)

    for size in (1, 1, 2):
        _transports.call(record, None, [torch.ones(size).to(device)])
    with _transports.override_target(Target("cpu", CHIPS["v6e"])):
        _transports.call(record, None, [torch.ones(1).to(device)])
    _transports.call(record, None, [torch.ones(1).to(device)])
    native = _transports.target_for(torch.ones(1).to(device)).chip.name
    assert traced == [(native, (1,)), (native, (2,)), ("v6e", (1,))]


@pytest.mark.default_stack
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.release
def test_any_number_of_shapes_stays_well_under_the_limit_on_memory_maps():
    run_python(
        """
        import torch, torch_bsattn as bsa
        from torch_bsattn._transports import call, dlpack, isolation

        def maps():
            return len(open("/proc/self/maps").readlines())

        def train(length):
            x = torch.randn(1, 2, length, 16, requires_grad=True)
            mask = bsa.masks.documents(torch.arange(length) // 99)
            bsa.block_sparse_attention(x, x, x, mask, is_causal=True).sum().backward()

        (doubled,) = call(lambda static, target, x: (2 * x,), None, [torch.ones(1 << 16)])
        train(600)
        before = maps()
        train(601)
        for_each_executable = (maps() - before) / 2
        for number in range(dlpack.MOST_EXECUTABLES + 10):
            call(lambda static, target, x: (x,), number, [torch.ones(1)])
        assert maps() < before + 4 * dlpack.MOST_EXECUTABLES - for_each_executable  # attention's have been let go
        alive = len(isolation.cpu_device().client.live_executables())
        assert alive >= 64 and before + alive * for_each_executable < 65_530 / 2
        assert (doubled == 2).all()  # a result outlives its program
        """,
        XLA_FLAGS=None,
    )


@pytest.mark.release
def test_a_forked_worker_gets_its_result_or_is_told_to_spawn():
    run_python(
        """
        import multiprocessing, pytest, torch, torch_bsattn as bsa

        def density():
            return bsa.masks.causal().density(1, 1, 4, 4)

        def attention():
            return bsa.block_sparse_attention(*[torch.ones(1, 1, 4, 8)] * 3).mean().item()

        def build():
            return repr(bsa.masks.documents(torch.arange(4)))

        def forked(work):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(work).get(timeout=120)

        assert forked(density) == density() == 10 / 16
        assert forked(build) == build()
        for work in (density, attention):
            pytest.raises(RuntimeError, forked, work).match('multiprocessing_context="spawn"')
        assert attention() == 1
        """
    )


def test_cpu_tensors_stay_on_the_cpu_under_any_override():
    with _transports.override_target(Target("tpu", CHIPS["v4"], pltpu.InterpretParams())):
        assert _transports.target_for(torch.ones(1)).platform == "cpu"
        assert (toy_kernels.Square.apply(torch.full((8, 128), 3.0)) == 9).all()


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_attention_shares_memory_with_jax_both_ways(kind, monkeypatch):
    transport = {"cpu": dlpack, "cuda": cuda}[kind]
    read, written = set(), set()
    to_jax, to_torch = transport.to_jax, dlpack.to_torch

    def noted(pointers, array):
        pointers.add(array.unsafe_buffer_pointer())
        return array

    monkeypatch.setattr(transport, "to_jax", lambda *args: noted(read, to_jax(*args)))
    monkeypatch.setattr(dlpack, "to_torch", lambda array, *args: to_torch(noted(written, array), *args))
    query, key, d_out = (torch.randn(1, 2, 128, 16, device=kind, requires_grad=True) for _ in range(3))
    value = torch.randn(1, 128, 2, 16, device=kind, requires_grad=True).transpose(1, 2)
    out = bsa.block_sparse_attention(query, key, value, masks.causal())
    assert {query.data_ptr(), key.data_ptr()} <= read
    assert value.data_ptr() not in read  # the one layout that forces a copy
    assert out.data_ptr() in written

    read.clear()
    gradients = torch.autograd.grad(out, (query, key, value), d_out)
    assert {x.data_ptr() for x in (query, key, out, d_out)} <= read
    assert {x.data_ptr() for x in gradients} <= written


@pytest.mark.newest_stack
def test_nothing_takes_the_chip_and_jax_can_still_have_it():
    run_python(
        """
        import importlib.util, jax, torch
        from jax._src import xla_bridge

        taken = []

        def take_the_chip():
            taken.append(True)
            raise RuntimeError("a mock")

        xla_bridge.register_backend_factory("tpu", take_the_chip, priority=300)
        options = dict(jax.config.values)

        torch_xla = importlib.util.find_spec("torch_xla") and importlib.import_module("torch_xla")
        import torch_bsattn as bsa
        from torch_bsattn import masks

        mask = bsa.BlockSparseAttention(masks.causal() & masks.documents(torch.arange(128) // 50)).attn_mask
        devices = ["cpu"]
        if torch_xla:
            assert not torch_xla._XLAC._xla_runtime_is_initialized()  # or `torch_xla.launch` could start no replica
            devices.append(torch_xla.device())
        assert 0 < mask.density(1, 1, 128, 128) < 0.5
        for device in devices:
            x = torch.ones(1, 1, 128, 16).to(device).requires_grad_()
            bsa.block_sparse_attention(x, x, x, mask).sum().backward()
            bsa.block_sparse_attention(x, x, x, is_causal=True, backend="pallas_tpu")
        assert not taken and not xla_bridge.backends_are_initialized()
        assert {name: jax.config.values[name] for name in options} == options

        assert (jax.numpy.ones(2) + 1).devices() == {jax.devices()[0]}
        assert taken
        assert bsa.block_sparse_attention(*[torch.ones(1, 1, 8, 16)] * 3).mean() == 1
        assert xla_bridge.backends_are_initialized()
        """,
        JAX_PLATFORMS=None,
    )


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("installed", "wanted", "refused"),
    [
        ("0.0.21", "0.0.20", False),
        ("0.0.53.1", "0.0.53", False),
        ("0.1.0", "0.0.53", False),
        ("0.0.52", "0.0.53", True),
    ],
)
def test_a_libtpu_too_old_for_jax_is_refused(monkeypatch, installed, wanted, refused):
    monkeypatch.setattr(metadata, "version", {"libtpu": installed, "jax": "0.12.1"}.get)
    monkeypatch.setattr(metadata, "requires", lambda _: ["numpy", f'libtpu=={wanted}.*; extra == "tpu"'])
    if refused:
        with pytest.raises(ValueError, match=r"libtpu 0\.0\.52 cannot read.*needs libtpu 0\.0\.53.*torch-tpu extra"):
            libtpu.check_versions()
        monkeypatch.setenv("TPU_LIBRARY_PATH", __file__)  # a build of the user's own
    libtpu.check_versions()


@pytest.mark.parametrize("name", CHIPS)
def test_the_attached_chip_is_read_from_the_pci_bus(monkeypatch, name):
    found = (4, libtpu.hardware_utils.TpuVersion[name])
    monkeypatch.setattr(libtpu.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: found)
    assert libtpu.attached_chip() == CHIPS[name]


@pytest.mark.parametrize(("found", "cause"), [((4, "v3"), "a v3 chip"), ((0, None), "no chip")])
def test_a_chip_that_the_kernels_are_not_tuned_for_is_announced(monkeypatch, found, cause):
    monkeypatch.setattr(libtpu, "chips_on_bus", lambda: found)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*slower"):
        assert libtpu.attached_chip() == UNKNOWN_CHIP


def test_cuda_without_the_plug_in_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(cuda.xla_client, "pjrt_plugin_loaded", lambda name: False)
    with pytest.raises(ImportError, match=rf"pip install 'jax\[cuda1\d\]=={re.escape(jax.__version__)}'"):
        cuda.open_client(0)


def test_the_cuda_client_opens_one_gpu_and_reserves_nothing(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setattr(cuda.xla_client, "pjrt_plugin_loaded", lambda name: True)
    monkeypatch.setattr(cuda.xla_client, "pjrt_plugin_initialized", lambda name: True)
    monkeypatch.setattr(cuda.xla_client, "make_c_api_client", lambda name, options, _: options)
    options = cuda.open_client(3)
    assert (options["preallocate"], options["visible_devices"]) == (False, [3])


@pytest.mark.cuda
def test_cuda_calls_follow_the_current_stream_on_the_tensors_gpu():
    gpu = torch.device("cuda", torch.cuda.device_count() - 1)
    free = torch.cuda.mem_get_info(gpu)[0]
    _transports.call(scaled, 2, [torch.ones(1024, device=gpu)])
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        x = torch.zeros(1024, device=gpu)
        torch.cuda._sleep(10**8)
        (result,) = _transports.call(scaled, 2, [x.add_(1)])
        x.zero_()
        assert (result.device, result.sum().item()) == (gpu, 2048)
    assert torch.cuda.mem_get_info(gpu)[0] > free / 2
