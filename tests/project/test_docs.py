"""Every Python block of the README and the manual runs. One that begins with an import begins a new program."""

import importlib.util
import re

import pytest

from tests.support.isolated import LOOPBACK, ROOT, run_python

pytestmark = pytest.mark.release

OPTIONAL = ("torch_xla", "torchax", "transformers", "diffusers")


def programs():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        found = []
        for block in re.findall(r"^```py\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            found += [block if block.startswith("import ") else found.pop() + block]
        yield from (pytest.param(program, id=f"{page.stem}-{number}") for number, program in enumerate(found, 1))


@pytest.mark.parametrize("program", list(programs()))
def test_it_runs(program):
    imported = re.findall(rf"^(?:import|from) ({'|'.join(OPTIONAL)})\b", program, re.MULTILINE)
    for package in imported + ["libtpu"] * ("check_tpu(" in program):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not available")
    if "use_spmd" in program or "import torchax" in program:  # both change a process for good
        run_python(program, CPU_NUM_DEVICES="4", JAX_NUM_CPU_DEVICES="4")
        return
    if "init_process_group" in program:
        run_python(program, RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", **LOOPBACK)
        return
    try:
        exec(program, {"__name__": "__main__"})
    except OSError as error:
        if "couldn't connect" not in str(error):
            raise
        pytest.skip("the model hub cannot be reached")
