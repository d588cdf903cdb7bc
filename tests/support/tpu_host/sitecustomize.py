"""Makes a whole Python process believe that it is on a TPU host: put this folder on PYTHONPATH.

JAX, torch_xla and TorchTPU look for chips on the PCI bus, and take other paths once they see one. This shows them
four, of the kind in MOCK_TPU. Nothing can run on those, so torch_xla's Python half is told that its device is a TPU
while its compiled half gets the CPU. No metadata server is asked, and no name resolves.
"""

import atexit
import glob
import os
import shutil
import socket
import tempfile
from pathlib import Path

# chip: (PCI id, the name of a host with four)
CHIPS = {
    "v4": ("0x005e", "v4-8"),
    "v5e": ("0x0063", "v5litepod-4"),
    "v5p": ("0x0062", "v5p-8"),
    "v6e": ("0x006f", "v6e-4"),
    "tpu7x": ("0x0076", "tpu7x-8"),
    "tpu8i": ("0x0083", "tpu7x-8"),
}
_pci_id, _host_name = CHIPS[os.environ.get("MOCK_TPU", "v5e")]

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
if not os.environ.get("MOCK_TPU_UNDESCRIBED"):  # as on a VM that leaves all this to its metadata server
    for name, value in {"ACCELERATOR_TYPE": _host_name, "WORKER_HOSTNAMES": "localhost", "WORKER_ID": "0"}.items():
        os.environ.setdefault(f"TPU_{name}", value)

_root, _owner = tempfile.mkdtemp(prefix="tpu-host-"), os.getpid()
atexit.register(lambda: os.getpid() == _owner and shutil.rmtree(_root, ignore_errors=True))
_BUS, _GROUPS = "/sys/bus/pci/devices", "/dev/vfio"
for number in range(4):
    device, group = Path(_root + _BUS, f"0000:00:0{number}.0"), Path(_root + _GROUPS, str(number))
    device.mkdir(parents=True)
    group.mkdir(parents=True)
    (device / "vendor").write_text("0x1ae0\n")
    (device / "device").write_text(f"{_pci_id}\n")
    (device / "iommu_group").symlink_to(group)


def _moved(path):
    return type(path)(_root + str(path)) if str(path).startswith((_BUS, _GROUPS)) else path


def _redirect(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda path, *args, **options: real(_moved(path), *args, **options))


_redirect(glob, "glob")
_redirect(Path, "iterdir")
_redirect(Path, "stat")

_putenv = os.putenv  # what compiled code reads; `os.environ` keeps a copy of its own
os.putenv = lambda name, value: _putenv(name, "CPU" if os.fsdecode(name) == "PJRT_DEVICE" else value)
_putenv("PJRT_DEVICE", "CPU")


def _no_network(*args, **options):
    raise OSError("this mock of a TPU host has no network")


socket.getaddrinfo = _no_network
