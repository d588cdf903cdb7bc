"""The environment, markers and fixtures of every test.

`make test-tpu` sets BSATTN_TEST_TPU: to 1 for the suite on one chip, and then to "spmd" for spmd_cases.py on four.
"""

import atexit
import gc
import importlib.util
import os
import sys

from tests.support.isolated import OFF_THE_CHIP, RARE_COLLECTIONS, SOME_HOST

gc.set_threshold(*RARE_COLLECTIONS)

ON_TPU = os.environ.get("BSATTN_TEST_TPU") in ("1", "spmd")

# All of this is read when jax, torch_xla or libtpu loads.
if ON_TPU:
    os.environ["PJRT_DEVICE"] = "TPU"
else:
    os.environ.update({**SOME_HOST, **os.environ, **OFF_THE_CHIP})
os.environ["JAX_PLATFORMS"] = "cpu"  # for the tests' own use of JAX; the library does not need it
if not ON_TPU:  # the tests' programs are tiny, so optimising their machine code takes longer than running it
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    older_emitters = " --xla_cpu_use_fusion_emitters=false" if importlib.util.find_spec("torch_xla") else ""
    os.environ.setdefault("XLA_FLAGS", flags + older_emitters)
# Inductor would start Python anew for each core, and again to try each of the CPU's instruction sets.
os.environ.update({"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0", **os.environ})

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis.internal.conjecture import providers  # noqa: E402

# Hypothesis also draws numbers that it finds in imported source, which ties a seeded test to those run before it.
providers._get_local_constants = providers.Constants

torch.set_num_threads(1)  # its idle threads spin, and starve the other workers

INSTALLED = {
    "xla": importlib.util.find_spec("torch_xla") is not None,
    "libtpu": importlib.util.find_spec("libtpu") is not None,
    "cuda": torch.cuda.is_available(),
    "torch_tpu": importlib.util.find_spec("torch_tpu") is not None,
    "torchax": importlib.util.find_spec("torchax") is not None,
}


def _use_four_chips():
    chips = torch_xla._internal.tpu.num_available_chips()
    if chips < 4:
        print(f"The SPMD cases need four chips, and this host has {chips}; they are skipped.")
        return False
    if chips > 4 or torch_xla._internal.tpu.num_tpu_workers() > 1:
        os.environ.update(TPU_VISIBLE_CHIPS="0,1,2,3", TPU_CHIPS_PER_PROCESS_BOUNDS="2,2,1", TPU_PROCESS_BOUNDS="1,1,1")
    torch_xla.runtime.use_spmd()
    return True


if INSTALLED["xla"]:
    import torch_xla.backends

    if ON_TPU:  # else torch_xla multiplies float32 in bfloat16, in every model that a test compares with
        torch_xla.backends.set_mat_mul_precision("highest")
    if os.environ.get("BSATTN_TEST_TPU") == "spmd":
        INSTALLED["xla"] = _use_four_chips()

    # Autograd sizes its device queues at the first backward, so a CPU backward before this line would
    # break every later one on xla. torch.utils.checkpoint looks for the module torch.xla.
    torch_xla.device()
    torch._register_device_module("xla", torch_xla)

DEVICES = ["cpu", pytest.param("xla", marks=pytest.mark.xla)]
if INSTALLED["cuda"]:
    DEVICES.append(pytest.param("cuda", marks=pytest.mark.cuda))


def pytest_addoption(parser):
    parser.addoption("--share-stacks", action="store_true", help="leave out the slow tests that the other stack runs")
    parser.addoption("--release", action="store_true", help="also run the tests that are marked `release`")


def pytest_configure(config):
    for name in INSTALLED:
        config.addinivalue_line("markers", f"{name}: skipped where {name} is not available")


def pytest_collection_finish():
    """Spares the collector its walks over all that was imported."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or nanobind reports the frozen objects as leaks


def _parameter(item, name):
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def _is_pointless(item):
    """No one would interpret the GPU's kernels in torch_xla's graph, or the TPU's on a GPU."""
    return (_parameter(item, "device"), _parameter(item, "backend")) in (("xla", "pallas_gpu"), ("cuda", "pallas_tpu"))


def _is_for_a_release(item):
    is_a_repeat = item.get_closest_marker("release_on_xla") and _parameter(item, "device") == "xla"
    is_on_gpu = item.get_closest_marker("release_on_gpu") and _parameter(item, "backend") == "pallas_gpu"
    return is_a_repeat or (is_on_gpu and not INSTALLED["cuda"]) or item.get_closest_marker("release")


def _stack_of(item):
    """The marker that holds for it: its function's, or else its case's, or else its file's."""
    names = [marker.name for marker in item.iter_markers()]
    if INSTALLED.keys() & names:  # it runs wherever it can
        return "both_stacks"
    return next((name for name in names if name in ("default_stack", "newest_stack", "both_stacks")), "both_stacks")


def pytest_collection_modifyitems(config, items):
    other_stack = "newest_stack" if INSTALLED["xla"] else "default_stack"

    def is_left_out(item):
        is_the_others = config.getoption("--share-stacks") and _stack_of(item) == other_stack
        return is_the_others or (_is_for_a_release(item) and not config.getoption("--release"))

    items[:] = [item for item in items if not _is_pointless(item)]
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
    for item in items:
        for name, installed in INSTALLED.items():
            if not installed and item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=f"{name} is not available"))


@pytest.fixture(autouse=True)
def _seeded():
    """So that no test's data depends on which tests its worker ran before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_lengths():
    """So that no test's calls are padded because of another's."""
    if buckets := sys.modules.get("torch_bsattn._geometry.buckets"):
        buckets.history.cache_clear()


@pytest.fixture
def exact_lengths(monkeypatch):
    """For a test of the kernels' own ragged edges, which a bucket would hide."""
    monkeypatch.setattr("torch_bsattn._geometry.buckets.LONGEST", 0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)
