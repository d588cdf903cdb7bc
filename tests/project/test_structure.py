"""The direction of imports, and the public names."""

import ast
from pathlib import Path

import torch_bsattn

ROOT = Path(__file__).parent.parent
BACKENDS = ("tpu", "gpu", "xla")


def imports(folder):
    """Every dotted name that the Python files under `folder` import, each with its file."""
    found = []
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found += [(alias.name, path) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                found += [(f"{node.module}.{alias.name}", path) for alias in node.names]
    assert found
    return found


def within(found, *packages):
    return [(name, path) for name, path in found if any(f"{name}.".startswith(f"{p}.") for p in packages)]


def test_the_kernels_know_no_torch():
    assert not within(imports("jax_kernels"), "torch", "torch_xla", "torchax", "torch_bsattn")


def test_only_a_backend_imports_itself():
    everything = imports("jax_kernels") + imports("torch_bsattn")
    for backend in BACKENDS:
        users = {path.parent for _, path in within(everything, f"jax_kernels.{backend}")}
        assert users <= {ROOT / "jax_kernels" / backend}


def test_transports_know_nothing_of_attention():
    found = imports("torch_bsattn/_transports")
    allowed = within(found, "jax_kernels.target", "jax_kernels.compat", "torch_bsattn._transports")
    assert within(found, "jax_kernels", "torch_bsattn") == allowed


def test_public_names():
    assert set(torch_bsattn.__all__) == {
        "BlockSparseAttention", "Mask", "block_sparse_attention", "block_sparse_matmul", "check_tpu", "hf",
        "masks", "sampled_block_matmul",
    }  # fmt: skip
    modules = {path.stem for path in (ROOT / "torch_bsattn").glob("[!_]*.py")}
    assert modules == {"hf", "masks"}
