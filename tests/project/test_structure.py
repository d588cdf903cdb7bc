"""What the layout promises: the direction of imports, the owners of private calls and of the text, and the names."""

import ast
import collections
import inspect
import re
from importlib import metadata
from pathlib import Path

import pytest

import torch_bsattn

pytestmark = pytest.mark.default_stack

ROOT = Path(__file__).parents[2]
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
        users = {path.parent for _, path in within(everything, f"jax_kernels.backends.{backend}")}
        assert users <= {ROOT / "jax_kernels/backends" / backend}


def test_transports_know_nothing_of_attention():
    found = imports("torch_bsattn/_transports")
    allowed = within(
        found, "jax_kernels.target", "jax_kernels.compat", "torch_bsattn._transports", "torch_bsattn._compat"
    )
    assert within(found, "jax_kernels", "torch_bsattn") == allowed


def test_public_names():
    assert set(torch_bsattn.__all__) == {
        "BlockSparseAttention", "Mask", "block_sparse_attention", "block_sparse_matmul", "check_tpu",
        "diffusers", "estimate", "flex_attention", "hf", "masks", "sampled_block_matmul", "varlen_attn",
    }  # fmt: skip
    modules = {path.stem for path in (ROOT / "torch_bsattn").glob("[!_]*.py")}
    assert modules == {"diffusers", "hf", "masks"}


def test_public_results_are_typed():
    found = [
        getattr(module, name)
        for module in (torch_bsattn, torch_bsattn.masks, torch_bsattn.hf, torch_bsattn.diffusers)
        for name in module.__all__
    ]
    found += [x for kind in found if inspect.isclass(kind) for name, x in vars(kind).items() if name[0] != "_"]
    results = {x.__qualname__: x.__annotations__["return"] for x in found if inspect.isfunction(x)}
    assert len(results) > 15
    assert not [name for name, result in results.items() if "Any" in str(result)]


def test_the_version_is_the_packages():
    assert torch_bsattn.__version__ == metadata.version("torch-bsattn")


def sources():
    paths = [path for package in ("torch_bsattn", "jax_kernels") for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in paths}


def private_names(tree):
    """(those that it defines, those that it takes from something else)."""
    defined, taken = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else taken).add(node.attr)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            defined.add(node.target.id)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            dotted = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            taken.update(part for name in dotted if not name.startswith("torch_bsattn") for part in name.split("."))
    return defined, {name for name in taken if re.match("_[^_]", name)}


def test_private_parts_of_other_libraries_are_used_only_by_transports_and_compat_files():
    """The names allowed by hand are a named tuple's, and the one by which transformers documents its choice."""
    free = re.compile(r"/_transports/|/_?compat\.py")
    names = {path: private_names(tree) for path, tree in sources().items()}
    ours = {"_asdict", "_fields", "_replace", "_attn_implementation"}.union(
        *(own for path, (own, _) in names.items() if not free.search(path))
    )
    foreign = {path: taken - ours for path, (_, taken) in names.items() if taken - ours}
    assert "_version" in foreign["torch_bsattn/_compat.py"]
    assert not {path: taken for path, taken in foreign.items() if not free.search(path)}


def test_only_the_syntax_writes_or_searches_a_masks_text():
    def has_text(tree):
        strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        return any(re.match(r'\["|(, )?"(b|h|q|kv|shift|at)"', text) for text in strings if isinstance(text, str))

    writers = {path for path, tree in sources().items() if has_text(tree)}
    assert writers == {"torch_bsattn/_mask/syntax.py", "torch_bsattn/_mask/flex/record.py"}  # the second, of scripts


def test_a_class_name_means_one_thing():
    """Each backend has its own tiling, its own walk, and a step of it."""
    names = [node.name for tree in sources().values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert {name for name, count in collections.Counter(names).items() if count > 1 and name[0] != "_"} <= {
        "Step",
        "Tiling",
        "Walk",
    }


def test_no_file_is_over_400_lines():
    paths = [
        path
        for folder in ("torch_bsattn", "jax_kernels", "benchmarks", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert not [path for path in paths if len(path.read_text().splitlines()) > 400]
