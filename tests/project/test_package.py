"""The wheel holds everything, and works away from the checkout and without torch_xla."""

import shutil
import zipfile

import pytest

from tests.support.isolated import ROOT, run_python

pytestmark = pytest.mark.release

PACKAGES = ("torch_bsattn", "jax_kernels")


def test_the_wheel_works_alone(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        wheel.extractall(site)

    run_python(
        """
        import os, sys

        optional = "torch_xla libtpu torch_tpu torchax transformers matplotlib tqdm".split()
        sys.modules.update(dict.fromkeys(optional))  # so that importing one fails

        import torch
        import torch_bsattn as bsa

        assert os.path.abspath(bsa.__file__).startswith(os.getcwd())
        x = torch.randn(1, 1, 64, 16)
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        torch.testing.assert_close(bsa.block_sparse_attention(x, x, x, bsa.masks.causal()), expected)
        try:
            bsa.check_tpu(lambda: x)
        except ImportError as error:
            assert "xla extra" in str(error)
        else:
            raise AssertionError("check_tpu did not ask for torch_xla")
        """,
        cwd=site,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
