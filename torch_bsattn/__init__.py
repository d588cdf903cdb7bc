"""Block-sparse attention for PyTorch on TPU."""

from torch_bsattn._transports import jax_import as _jax_import  # noqa: F401 - before all else that imports jax

# isort: split
from torch_bsattn import _released, diffusers, hf, masks  # noqa: F401 - it opens what earlier releases stored
from torch_bsattn._calls.flex import flex_attention
from torch_bsattn._calls.matmul import block_sparse_matmul, sampled_block_matmul
from torch_bsattn._calls.module import BlockSparseAttention
from torch_bsattn._calls.sdpa import block_sparse_attention
from torch_bsattn._calls.varlen import varlen_attn
from torch_bsattn._mask.mask import Mask
from torch_bsattn._offline.check_tpu import check_tpu
from torch_bsattn._offline.estimate import estimate

__version__ = "0.2.0"

__all__ = [
    "BlockSparseAttention",
    "Mask",
    "block_sparse_attention",
    "block_sparse_matmul",
    "check_tpu",
    "diffusers",
    "estimate",
    "flex_attention",
    "hf",
    "masks",
    "sampled_block_matmul",
    "varlen_attn",
]
