"""Asks pip's registry for libtpu. If it is withheld, writes the packages that set-up must leave out to the given file.

pip ends in the same way whether a registry refuses a package or cannot be reached. Only its log tells the two apart.
"""

import re
import subprocess
import sys
from pathlib import Path

LEFT_OUT = "libtpu\ntorch-tpu\n"  # without libtpu, TorchTPU aborts `import torch`


def is_withheld() -> bool:
    command = [sys.executable, "-m", "pip", "index", "versions", "libtpu", "--no-input", "-vv"]
    pip = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if pip.returncode == 0:
        return False
    failures = re.findall(r"(?:Could not fetch URL|Skipping page) .*", pip.stdout)
    faults = [failure for failure in failures if not re.search(r": 40[34] Client Error", failure)]
    if faults or "No matching distribution found for libtpu" not in pip.stdout:
        cause = "\n".join(faults) or pip.stdout
        sys.exit(f"ERROR: pip could not ask for libtpu. Check the network and pip's settings, and try again.\n{cause}")
    return True


if __name__ == "__main__" and is_withheld():
    withheld = Path(sys.argv[1])
    withheld.write_text(LEFT_OUT)
    print(
        f"WARNING: the package registry offers no libtpu, so nothing in {withheld.parent} can use or compile for a TPU."
    )
