"""Whole processes on the mock of a TPU host, where JAX and the runtimes take other paths than they do here."""

import functools
import json
import re
import sys

import pytest

from tests.support.isolated import ROOT, run_on_tpu_host

BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def run_program(name, chip, **variables):
    run_on_tpu_host(f"from tests.runtimes.tpu_host_programs import {name}; {name}({chip!r})", chip, **variables)


@pytest.mark.xla
@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_on_torch_xla_the_examples_reach_the_chips_kernels_and_compile(chip):
    run_program("examples_on_torch_xla", chip)


@pytest.mark.torch_tpu
@pytest.mark.parametrize("chip", ["v5e", "v6e", "tpu7x"])
def test_on_torch_tpu_the_example_reaches_the_chips_kernels_and_they_compile(chip):
    run_program("example_on_torch_tpu", chip)


@pytest.mark.torchax
@pytest.mark.libtpu
def test_torchax_and_the_benchmark_write_what_libtpu_reads():
    run_program("lowered_by_jax_itself", "v6e", JAX_PLATFORMS="cpu")


@functools.cache
def after_importing(*modules, flags=None):
    """(the environment that libtpu would read, our warnings up to the first call)."""
    output = run_on_tpu_host(
        f"""
        import json, os, sys, warnings

        with warnings.catch_warnings(record=True) as caught:
            import {", ".join(modules)}
            if "torch_bsattn" in sys.modules:
                import torch
                torch_bsattn._transports.target_for(torch.empty(1, device="xla"))
        settings = {{name: value for name, value in os.environ.items() if name.startswith(("LIBTPU", "TPU_ML"))}}
        print(json.dumps([settings, [str(w.message) for w in caught if w.category is RuntimeWarning]]))
        """,
        LIBTPU_INIT_ARGS=flags,
        TPU_LIBRARY_PATH=__file__,  # JAX sets its flags only if it finds a file for libtpu; nothing here loads it
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.xla
@pytest.mark.parametrize("order", ["torch_bsattn jax torch_xla", "torch_xla torch_bsattn"])
@pytest.mark.release
def test_torch_xla_gets_the_flags_that_it_would_have_had_without_us(order):
    flags = "--xla_tpu_scoped_vmem_limit_kib=65536"
    alone, _ = after_importing("torch_xla", flags=flags)
    assert {flags, f"{BARRIER}=false"} <= set(alone["LIBTPU_INIT_ARGS"].split())
    assert after_importing(*order.split(), flags=flags) == [alone, []]


@pytest.mark.xla
@pytest.mark.libtpu
def test_flags_that_the_users_own_import_of_jax_spoilt_are_reported_with_a_remedy_that_works():
    settings, (warning,) = after_importing("jax", "torch_bsattn", "torch_xla")
    assert f"{BARRIER}=true" in settings["LIBTPU_INIT_ARGS"]
    assert "jax was imported before torch_xla" in warning
    remedy = re.search(r"with LIBTPU_INIT_ARGS=(\S+)\.$", warning)[1]
    settings, warnings = after_importing("jax", "torch_bsattn", "torch_xla", flags=remedy)
    assert (f"{BARRIER}=true" in settings["LIBTPU_INIT_ARGS"], warnings) == (False, [])


@pytest.mark.libtpu
def test_jax_keeps_its_own_settings_and_its_own_check_of_libtpu():
    run_on_tpu_host(
        f"""
        import os
        from importlib import metadata
        from unittest import mock

        import pytest, torch, torch_bsattn
        import jax, libtpu
        from jax._src import cloud_tpu_init, xla_bridge
        from torch_bsattn._transports.libtpu import check_versions

        assert torch_bsattn.block_sparse_attention(*[torch.ones(1, 1, 8, 16)] * 3).mean() == 1
        assert cloud_tpu_init.running_in_cloud_tpu_vm and "LIBTPU_INIT_ARGS" not in os.environ

        def lower():
            from tests.support import toy_kernels
            from jax_kernels.target import Target
            kernel = jax.jit(lambda x: toy_kernels.forward(None, Target("tpu"), x))
            with torch_bsattn._transports.isolation.backends_held_back():
                jax.export.export(kernel, platforms=["tpu"])(jax.ShapeDtypeStruct((8, 128), "float32"))

        if hasattr(cloud_tpu_init, "is_libtpu_at_least"):  # an older JAX asks its TPU for a date
            lower(), check_versions()
            for version in ("0.0.52", "0.0.53"):
                with (
                    mock.patch.object(libtpu, "__version__", version),
                    mock.patch.object(metadata, "version", {{"libtpu": version, "jax": jax.__version__}}.get),
                ):
                    for check in (lower, check_versions):
                        jax.clear_caches()
                        if version == "0.0.52":
                            pytest.raises((RuntimeError, ValueError), check).match(r"libtpu.*0\\.0\\.53")
                        else:
                            check()

        def open_chip(*args, **options):
            raise RuntimeError(os.environ["LIBTPU_INIT_ARGS"])

        with mock.patch.object(xla_bridge, "make_tpu_client", open_chip), mock.patch("threading.Timer"):
            pytest.raises(RuntimeError, jax.devices).match("{BARRIER}=true")
        """
    )


def make(target, *settings, **variables):
    """On the mock, with this environment in place of one of its own."""
    command = ["make", "-C", str(ROOT), "-o", "setup", target, f"VENV={sys.prefix}", *settings]
    return run_on_tpu_host(f"import os; os.execvp('make', {command})", PYTEST_XDIST_WORKER=None, **variables)


@pytest.fixture
def probe(tmp_path):
    """pytest's arguments for a test that prints what conftest.py has set up."""
    (tmp_path / "probing.py").write_text(
        "def pytest_collection_finish():\n"
        "    import torch_xla.backends\n"
        "    runtime, precision = torch_xla.runtime, torch_xla.backends.get_mat_mul_precision()\n"
        "    print('\\nset up:', runtime.device_type(), precision, 'SPMD' if runtime.is_spmd() else 'alone')\n"
    )
    return f"-q -s -o 'pythonpath=. {tmp_path}' -p probing"


@pytest.mark.release
@pytest.mark.xla
def test_make_test_starts_on_a_host_that_leaves_its_description_to_the_metadata_server(probe):
    output = make("test", "WORKERS=0", f"PYTEST_ARGS={probe} tests/project/test_structure.py", MOCK_TPU_UNDESCRIBED="1")
    assert "set up: CPU default alone" in output


@pytest.mark.release
@pytest.mark.xla
def test_make_test_tpu_takes_the_chips_at_full_precision_and_then_runs_the_spmd_cases(probe):
    suite, spmd = f"PYTEST_ARGS={probe} tests/project/test_structure.py", f"SPMD_ARGS={probe} -k a_bad_one_is_explained"
    output = make("test-tpu", suite, spmd, CPU_NUM_DEVICES="4")
    assert re.findall("set up: (.*)", output) == ["TPU highest alone", "TPU highest SPMD"]
    assert len(re.findall(r"\d+ passed", output)) == 2
