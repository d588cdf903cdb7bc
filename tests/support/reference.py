"""Dense attention in plain PyTorch on the CPU, and the rule that results are held to."""

import torch
import torch.nn.functional as F

import torch_bsattn as bsa
from jax_kernels.backends import BACKENDS as _BACKENDS

BACKENDS = list(_BACKENDS)


def inputs(
    batch=1,
    heads=1,
    q_len=256,
    kv_len=None,
    width=32,
    *,
    kv_heads=None,
    v_width=None,
    dtype=torch.float32,
    seed=0,
):
    generator = torch.Generator().manual_seed(seed)
    kv = (batch, kv_heads or heads, q_len if kv_len is None else kv_len)
    shapes = [(batch, heads, q_len, width), (*kv, width), (*kv, v_width or width)]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def positions(q_len, kv_len=None):
    """(q, kv) as a column and a row, to build a dense mask from."""
    return torch.arange(q_len)[:, None], torch.arange(q_len if kv_len is None else kv_len)[None, :]


def dense_attention(query, key, value, sinks=None, *, allowed=None, scale=None, modify=None, keep=None):
    """(out, lse) in the inputs' dtype. `modify` maps the dense scores; `keep` multiplies the weights."""
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if modify is not None:
        scores = modify(scores).to(query.dtype)
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : key.shape[2]]
    if keep is not None:
        weights = weights * keep.to(weights.dtype)
    top = scores.detach().amax(-1)  # logsumexp's own gradient loses the sum beside a huge maximum
    lse = top + (scores - top[..., None]).logsumexp(-1)
    return weights @ value, lse.masked_fill(empty[..., 0], -torch.inf)


def with_gradients(attend, tensors, use_lse=True):
    """[out, lse, *gradients] on the CPU, of a seeded loss on the output and the finite part of lse."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out, lse = attend(*leaves)
    generator = torch.Generator().manual_seed(1)
    # Rounded to 8 bits, so that every dtype starts from the same gradients.
    d_out, d_lse = (torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype).to(x.device) for x in (out, lse))
    results, seeds = ((out, lse), (d_out, d_lse)) if use_lse else ((out,), (d_out,))
    grads = torch.autograd.grad(results, leaves, seeds)
    if out.device.type == "xla":
        import torch_xla

        torch_xla.sync()
    return [x.detach().cpu() for x in (out, lse, *grads)]


def assert_as_accurate(name, got, exact, plain, dtype):
    """FlashAttention's rule: at most twice plain PyTorch's error in the same dtype, plus a rounding term.

    The term is one unit in the last place of the largest value, or of 1, the scale of the inputs. In float32
    it is 8 units, since there the order of a sum is what decides the error.
    """
    assert got.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(got[~finite].double(), exact[~finite]), f"{name} differs where it is not finite"
    if finite.any():
        got, exact, plain = (x[finite].double() for x in (got, exact, plain))
        rounding = torch.finfo(dtype).eps * max(1.0, exact.abs().max().item()) * (8 if dtype == torch.float32 else 1)
        error, bound = (got - exact).abs().max().item(), 2 * (plain - exact).abs().max().item() + rounding
        assert error <= bound, f"{name} is off by {error:.3g}, over {bound:.3g}"


def _unseen(tensors, allowed):
    """bool [B, Hkv, Lkv]."""
    query, key = tensors[:2]
    seen = allowed.expand(*query.shape[:3], key.shape[2]).any(2)
    return ~seen.unflatten(1, (key.shape[1], -1)).any(2)


def _spoilt(tensor, unseen):
    garbage = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=tensor.dtype)[torch.arange(tensor.shape[2]) % 3]
    return torch.where(unseen[..., None], garbage[:, None], tensor)


def check(tensors, mask, allowed, *, device="cpu", use_lse=True, modify=None, keep=None, spoil=False, **options):
    """Holds output, lse and all gradients to float64. `allowed` is `mask`, built independently and dense.

    With `spoil` the library gets NaN and infinities in the keys and values that no query attends to.
    lse is float32, and is held to float32's accuracy whatever the inputs' dtype.
    `tensors` is query, key, value and perhaps sinks. Returns what `with_gradients` gives for the library.
    """
    dtype, scale = tensors[0].dtype, options.get("scale")
    options.setdefault("enable_gqa", tensors[0].shape[1] != tensors[1].shape[1])

    def ours(query, key, value, sinks=None):
        return bsa.block_sparse_attention(query, key, value, mask, sinks=sinks, return_lse=True, **options)

    def dense(*leaves):
        return dense_attention(*leaves, allowed=allowed, scale=scale, modify=modify, keep=keep)

    unseen = _unseen(tensors, allowed) if spoil else None
    given = [tensors[0], *(_spoilt(x, unseen) for x in tensors[1:3]), *tensors[3:]] if spoil else tensors
    got = with_gradients(ours, [tensor.to(device) for tensor in given], use_lse)
    assert not (spoil and (got[3][unseen].any() or got[4][unseen].any())), "an unseen key has a gradient"
    exact = with_gradients(dense, [tensor.double() for tensor in tensors], use_lse)
    plain = with_gradients(dense, tensors, use_lse)
    assert [x.dtype for x in got] == [dtype, torch.float32, *(tensor.dtype for tensor in tensors)]
    names = ("out", "lse", "d_query", "d_key", "d_value", "d_sinks")
    for name, *results in zip(names, got, exact, plain, strict=False):
        assert_as_accurate(name, *results, dtype)
    if dtype != torch.float32:
        assert_as_accurate("lse", got[1], exact[1], dense(*(x.float() for x in tensors))[1], torch.float32)

    if len(tensors) == 3 and modify is None and keep is None:
        full = None if allowed is None else allowed.expand(*tensors[0].shape[:3], tensors[1].shape[2])
        doubles = (tensor.double() for tensor in tensors)
        torchs = F.scaled_dot_product_attention(*doubles, full, scale=scale, enable_gqa=options["enable_gqa"])
        assert_as_accurate("out against scaled_dot_product_attention", got[0], torchs, plain[0], dtype)
    return got
