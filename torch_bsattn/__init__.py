"""Block-sparse attention for PyTorch on TPU."""

from torch_bsattn._transports import jax_import as _jax_import  # noqa: F401 - before all else that imports jax

# isort: split
from torch_bsattn import hf, masks
from torch_bsattn._check_tpu import check_tpu
from torch_bsattn._functional import block_sparse_attention
from torch_bsattn._mask import Mask
from torch_bsattn._matmul import block_sparse_matmul, sampled_block_matmul
from torch_bsattn._module import BlockSparseAttention

__all__ = [
    "BlockSparseAttention",
    "Mask",
    "block_sparse_attention",
    "block_sparse_matmul",
    "check_tpu",
    "hf",
    "masks",
    "sampled_block_matmul",
]
