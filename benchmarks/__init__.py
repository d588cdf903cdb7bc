import os

from jax._src import hardware_utils

HAS_TPU = hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0  # looks at the PCI bus only
if not HAS_TPU:
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # else libtpu asks a cloud metadata server what host this is
