"""`masks.from_mask_mod` against PyTorch's own `create_mask`."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

from benchmarks import masks as benchmark
from benchmarks.contenders.tpu_ours import training_step
from benchmarks.model.tpu_compile import compile_for
from tests.support import mask_mods
from tests.support.inside import expression, lowered
from tests.support.mask_mod_forms import FORMS, SMALL, T
from tests.support.mask_mods import (
    BATCH,
    HEADS,
    LENGTH,
    SIZES,
    assert_tiles_are_safe,
    compilations,
    dense,
    for_kernels,
    one_a_head,
    plan_of,
)
from tests.support.reference import BACKENDS, check, inputs, positions
from torch_bsattn import masks
from torch_bsattn._mask.conversions import as_mask
from torch_bsattn._mask.flex import replay
from torch_bsattn._mask.operands import Sizes

pytestmark = [pytest.mark.default_stack, pytest.mark.release_on_gpu]


def name_of(build):
    return build.__name__


def assert_same(mask_mod, sizes=SMALL):
    mask, expected = masks.from_mask_mod(mask_mod), dense(mask_mod, sizes)
    assert torch.equal(mask.to_dense(*sizes), expected)
    return assert_tiles_are_safe(mask, expected, 4)


def shifted(mask_mod, offsets):
    return lambda b, h, q, kv: mask_mod(b, h, q + offsets[b], kv)


@pytest.mark.parametrize("build", mask_mods.ALL, ids=name_of)
def test_mask_is_create_masks_and_its_empty_tiles_are_skipped(build):
    assert assert_same(build(), SIZES) > 0.8


@pytest.mark.parametrize("form", FORMS)
def test_form_is_create_masks(form):
    assert_same(FORMS[form])


def test_each_float_operation_rounds_as_in_torch():
    """A compiler would fuse a product with a sum, and gather constants, which moves pairs on a boundary."""
    x, y = T.tenths
    mask_mod = one_a_head(
        [
            lambda b, h, q, kv: (x[q] - x[kv]) ** 2 + (y[q] - y[kv]) ** 2 <= 0.25,
            lambda b, h, q, kv: x[q] * y[kv] - y[q] * x[kv] >= 0,
            lambda b, h, q, kv: x[q] + 0.1 + 0.2 >= x[kv],
            lambda b, h, q, kv: q * 0.1 * 3 >= kv * 0.3,
            lambda b, h, q, kv: ((q + 8) * 0.7 + 0.1).floor() >= kv,
            lambda b, h, q, kv: (q - kv) * 0.1 - 0.5 > 0,
        ]
    )
    sizes = Sizes(1, 6, 40, 40)
    assert_same(mask_mod, sizes)
    _, tables = lowered(masks.from_mask_mod(mask_mod), sizes)
    assert max(table.numel() for table in tables) == 40, "it left the kernels for a table of pairs"


@pytest.mark.xla
def test_integers_are_exact_on_the_xla_device():
    """torch_xla's own `//` rounds to float32, and its `>>` towards zero."""

    def mask_mod(huge, ids32):
        return one_a_head(
            [
                lambda b, h, q, kv: huge[q] > huge[kv],
                lambda b, h, q, kv: (huge[q] // 1000) % 5 < (huge[kv] // (-3 - kv)) % 5,
                lambda b, h, q, kv: torch.div(huge[q], ids32[kv], rounding_mode="trunc") % 2 == 0,
                lambda b, h, q, kv: (huge // 2**40)[q] % 3 == (2**62 // huge)[kv] % 3,
                lambda b, h, q, kv: ((huge[q] >> kv) ^ (huge[kv] << 2 * q) ^ (ids32 >> 3)[kv]) & 1 == 1,
                lambda b, h, q, kv: (ids32[q] & huge[kv]) % 3 == 0,
            ]
        )

    sizes, mask = (1, 6, 40, 40), masks.from_mask_mod(mask_mod(T.huge.to("xla"), T.ids32.to("xla")))
    fallbacks = compilations(torch.device("xla"))[1]
    got = mask.to_dense(*sizes)
    assert compilations(got.device)[1] == fallbacks
    assert torch.equal(got.cpu(), dense(mask_mod(T.huge, T.ids32), sizes))


def test_a_deep_function_may_be_used_twice():
    """Its two copies are 3**20 operations each, if compared as trees."""

    def scrambled(b, h, q, kv):
        x = (q - kv).int()
        for _ in range(20):
            x = x ^ (x >> 3) ^ (x << 2)
        return x % 3 == 0

    sizes = Sizes(1, 1, 8, 8)
    once, twice = masks.from_mask_mod(scrambled), masks.from_mask_mod(scrambled) | masks.from_mask_mod(scrambled)
    exprs = [expression(mask, sizes)[0] for mask in (once, twice)]
    assert exprs[1] is exprs[0]


def random_mask_mod(seed):
    def mask_mod(b, h, q, kv):
        rng = random.Random(seed)

        def number(depth):
            if depth == 0:
                leaves = [
                    q,
                    kv,
                    q,
                    kv,
                    b,
                    h,
                    T.ids[b, q],
                    T.ids[b, kv],
                    T.ids32[q],
                    T.huge[kv] // 2**24,
                    T.scalar,
                ]
                return rng.choice(leaves) + rng.randint(-9, 9)
            x, y, small = number(depth - 1), number(rng.randrange(depth)), rng.choice([-7, -2, 3, 8])
            return rng.choice(
                [
                    *(lambda: x + y, lambda: x - y, lambda: x * small, lambda: (x % 50) * (y % 50)),
                    *(lambda: x // small, lambda: x % small, lambda: x % (y.abs() % 9 + 1), lambda: abs(x)),
                    *(lambda: x >> abs(small), lambda: x & y, lambda: x ^ y, lambda: torch.minimum(x, y)),
                    *(
                        lambda: x.clamp(-9, 9),
                        lambda: torch.where(truth(0), x, y),
                        lambda: T.xy[x % 80 - 40][1],
                    ),
                ]
            )()

        def truth(depth):
            if depth == 0:
                compare = rng.choice([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])
                return compare(number(rng.randrange(3)), number(rng.randrange(3)))
            x, y = truth(depth - 1), truth(rng.randrange(depth))
            return rng.choice([lambda: x & y, lambda: x | y, lambda: x ^ y, lambda: ~x & y])()

        return truth(2)

    return mask_mod


@pytest.mark.parametrize("seed", range(3))
def test_random_expression_is_create_masks(seed):
    assert_same(random_mask_mod(seed))


def test_an_index_may_mix_numbers_slices_and_positions():
    mask = masks.from_mask_mod(lambda b, h, q, kv: T.xy[q, -1] + T.xy[q, :1].sum() > T.ids[..., kv][b])
    assert torch.equal(mask.to_dense(*SMALL)[:, 0], T.xy.sum(1)[:, None] > T.ids[:, None])
    ranked = masks.from_mask_mod(lambda b, h, q, kv: T.ids[:, q].argmax() == T.ids[1, kv])
    assert torch.equal(ranked.to_dense(*SMALL)[0, 0], T.ids.argmax(0)[:, None] == T.ids[1])


@pytest.mark.parametrize("backend", ["pallas_tpu", "pallas_gpu"])  # the xla backend reads a mask as `to_dense` does
def test_attention_under_every_published_mask(backend):
    mask_mod, heads = one_a_head(list(map(for_kernels, mask_mods.PUBLISHED))), len(mask_mods.PUBLISHED)
    allowed = dense(mask_mod, (BATCH, heads, LENGTH, LENGTH))
    check(inputs(BATCH, heads, LENGTH, width=8), masks.from_mask_mod(mask_mod), allowed, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.release
def test_attention_under_packed_pairs_a_bool_tensor_and_a_built_in_mask(backend):
    sizes = (1, HEADS, 130, 250)
    q, kv = positions(*sizes[2:])
    tensor = torch.rand(sizes, generator=torch.Generator().manual_seed(0)) < 0.7
    tensor[0, 0, :, 128:] = False
    mask = ~masks.from_mask_mod(mask_mods.hashed()) & as_mask(tensor) & masks.sliding_window(left=100, right=60)
    allowed = ~dense(mask_mods.hashed(), sizes) & tensor & (q - kv <= 100) & (kv - q <= 60)
    check(inputs(*sizes, width=8), mask, allowed, backend=backend)
    assert mask.density(*sizes) == allowed.sum().item() / allowed.numel()


@pytest.mark.release
def test_attention_under_random_expressions():
    mask_mod = one_a_head([random_mask_mod(seed) for seed in (1, 7)])
    check(inputs(2, 2, 40, width=8), masks.from_mask_mod(mask_mod), dense(mask_mod, (2, 2, 40, 40)))


def test_a_window_of_positions_has_the_built_in_plan_at_a_million_tokens():
    def window(b, h, q, kv):
        return (q >= kv) & (q - kv < 1024)

    sizes = Sizes(2, 4, 2**20, 2**20)
    ours, built_in = (plan_of(mask, sizes) for mask in (masks.from_mask_mod(window), masks.sliding_window(left=1023)))
    assert isinstance(ours.tiles, np.ndarray), "it was not planned on the host"
    assert all(np.array_equal(*pair) for pair in zip(ours, built_in, strict=True))


def test_captured_int64_values_skip_as_many_tiles_as_positions_do():
    time = torch.arange(8192) * 2**21 - 2**33
    by_time = masks.from_mask_mod(lambda b, h, q, kv: (time[q] - time[kv]).abs() <= 1000 * 2**21)
    by_place = masks.sliding_window(left=1000, right=1000)
    ours, built_in = (plan_of(mask, Sizes(1, 1, 8192, 8192)) for mask in (by_time, by_place))
    assert np.array_equal(ours.count, built_in.count)
    assert np.array_equal(ours.full, built_in.full)


def test_products_of_positions_are_exact_where_they_pass_32_bits():
    mask = masks.from_mask_mod(lambda b, h, q, kv: (q - kv) ** 2 < 100)
    expected = (torch.arange(70_000) - 65_540).abs() < 10  # 65536 ** 2 wraps to 0
    assert torch.equal(mask.shift(65_540).to_dense(1, 1, 1, 70_000)[0, 0, 0], expected)
    assert mask.to_dense(1, 1, 1, 70_000).sum() == 10


def test_an_index_out_of_range_is_harmless_where_it_is_masked():
    near, opening = torch.arange(50) % 3 == 0, torch.arange(10) % 2 == 0
    q, kv = positions(200)
    window = masks.from_mask_mod(lambda b, h, q, kv: (q >= kv) & (q - kv < 50) & near[q - kv])
    prefix = masks.from_mask_mod(lambda b, h, q, kv: (kv < 10) & opening[kv])
    expected = (q >= kv) & (q - kv < 50) & ((q - kv) % 3 == 0) | (kv < 10) & (kv % 2 == 0)
    assert torch.equal((window | prefix).to_dense(1, 1, 200, 200)[0, 0], expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda flags: lambda b, h, q, kv: (q < 20) & (kv <= q) & flags[kv],
        lambda flags: lambda b, h, q, kv: (kv >= 10) | flags[kv],
        lambda flags: lambda b, h, q, kv: torch.where(q - 20 < 0, flags.long()[q], kv % 2) > 0,
        lambda flags: lambda b, h, q, kv: (kv // 2 < 16) & flags[: len(flags) // 2 + 6][kv // 2],
    ],
)
def test_a_tensor_may_end_where_the_positions_mask_it(build):
    flags, sizes = T.ids[0] > 0, (1, 1, 40, 40)
    assert torch.equal(masks.from_mask_mod(build(flags[:20])).to_dense(*sizes), dense(build(flags), sizes))


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, kv: (q < 21) & (kv <= q) & (T.real[:20][kv] > 0.5),
        lambda b, h, q, kv: (kv < 10) | (T.real[:20][kv] > 0.5),
        lambda b, h, q, kv: (q - kv == 7) & (kv % 8 == 5) & (T.ids[0, :20][kv] > 0),
        lambda b, h, q, kv: T.close[:20][kv] > T.close[q],
    ],
)
def test_a_tensor_may_not_end_where_it_is_still_read(mask_mod):
    with pytest.raises(ValueError, match="indexes an axis of size 20 out of range"):
        masks.from_mask_mod(mask_mod).to_dense(1, 1, 40, 40)


def test_a_row_shifted_before_a_guarded_tensor_does_not_wrap_round_to_its_end():
    def mask_mod(b, h, q, kv):
        return (q < 6 * T.scalar) & (T.ids[b, q] == T.ids[b, kv])

    expected = torch.nn.functional.pad(dense(mask_mod, SMALL)[:, :, :2], (0, 0, 2, 0))
    assert torch.equal(masks.from_mask_mod(mask_mod).shift(-2).to_dense(2, 3, 4, 40), expected)


@pytest.mark.parametrize("form", ["floor rules", "long axis", "int64 bits"])
def test_shifts_nest_and_differ_by_example(form):
    offsets = torch.tensor([3, 20])
    mask = (masks.causal() & masks.from_mask_mod(FORMS[form]).shift(offsets)).shift(4)
    expected = dense(shifted(FORMS[form], offsets + 4), (2, 3, 9, 40)) & torch.ones(9, 40).tril(4).bool()
    assert torch.equal(mask.to_dense(2, 3, 9, 40), expected)


def test_a_row_shifted_outside_a_captured_tensor_is_empty_even_under_not():
    mask = ~masks.from_mask_mod(FORMS["chained index"]).shift(torch.tensor([-2, 36]))
    different = ~dense(FORMS["chained index"], SMALL)
    expected = torch.zeros(2, 3, 6, 40, dtype=torch.bool)
    expected[0, :, 2:], expected[1, :, :4] = different[0, :, :4], different[1, :, 36:]
    assert torch.equal(mask.to_dense(2, 3, 6, 40), expected)


def test_pairs_are_packed_in_chunks_and_under_a_budget(monkeypatch):
    monkeypatch.setitem(replay.CHUNK, "cpu", 1000)
    assert_same(FORMS["wide product"])
    with pytest.raises(ValueError, match=r"2\.00 GiB for a bit for each pair.*mask_mod.*limit of 1 GiB"):
        masks.from_mask_mod(mask_mods.hashed()).density(1, 1, 2**17, 2**17)


@pytest.mark.parametrize(
    ("mask_mod", "error", "message"),
    [
        (lambda b, h, q, kv: q > kv and kv > 2, TypeError, "control flow.*`a & b`"),
        (lambda b, h, q, kv: q > 0 if h == 0 else kv > 0, TypeError, "torch.where"),
        (lambda b, h, q, kv: 0 <= q - kv < 4, TypeError, "control flow"),
        (lambda b, h, q, kv: q - kv < [4, 8][h], TypeError, "tensor rather than a list"),
        (lambda b, h, q, kv: q - kv < T.scalar.item(), TypeError, r"\.item\(\)"),
        (lambda b, h, q, kv: T.scalar.add_(q) > 0, TypeError, "in place"),
        (lambda b, h, q, kv: q - kv, TypeError, "returns torch.int64"),
        (lambda b, h, q, kv: None, TypeError, "returns a NoneType"),
        (lambda b, h, q, kv: T.xy[q] > kv, ValueError, r"returns shape \[2\]"),
        (lambda b, h, q, kv: T.real[q, kv] > 0, ValueError, "too many indices"),
        (lambda b, h, q, kv: (T.ids == q).nonzero().sum() > 0, ValueError, "nonzero.*depend on a value"),
        (lambda b, h, q, kv: torch.rand(()) < 0.5, TypeError, r"random numbers \(rand\).*outside"),
        (lambda b, h, q, kv: torch.rand_like(T.real)[q] < 0.5, TypeError, "random numbers"),
        (lambda b, h, q, kv: (q - kv).div_(2) > 3, TypeError, "float32 in place in a tensor of torch.int64"),
        (lambda q, kv: q > kv, TypeError, r"takes \(q, kv\); pass a function of \(b, h, q_idx, kv_idx\)"),
        ("causal", TypeError, "is a str"),
    ],
)
def test_a_bad_function_is_told_what_to_do(mask_mod, error, message):
    with pytest.raises(error, match=message):
        masks.from_mask_mod(mask_mod)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((2, 1, 50, 40), "at query 40, .* axis of size 40"), ((3, 1, 40, 40), "axis of size 2 out of range")],
)
def test_a_captured_tensor_that_is_too_short_is_an_error(sizes, message):
    with pytest.raises(ValueError, match=message):
        masks.from_mask_mod(FORMS["chained index"]).to_dense(*sizes)


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_every_mask_compiles_for_the_tpu(chip):
    """Packed pairs get a kernel of their own, or they would take the other masks out of theirs."""

    def is_packed(mask_mod):
        expr, _ = expression(masks.from_mask_mod(mask_mod), (BATCH, 1, LENGTH, LENGTH))
        return any(node.is_take and node.is_pairwise for node in expr.walk())

    named, randoms = list(map(for_kernels, mask_mods.ALL)), [random_mask_mod(seed) for seed in (1, 7)]
    assert [is_packed(fn) for fn in named] == [build in mask_mods.PACKED for build in mask_mods.ALL]
    wrapped = [lambda b, h, q, kv, fn=fn: fn(b, h, q % 40, kv % 40) for fn in randoms]  # their tensors' length
    steps = []
    for packed in (False, True):
        group = [fn for fn in named + wrapped if is_packed(fn) == packed]
        mask = masks.from_mask_mod(one_a_head(group))
        steps.append(training_step(chip, (BATCH, len(group), LENGTH, 128), (BATCH, len(group), LENGTH, 128), mask))
    fns, arguments = zip(*steps, strict=True)
    compiled = compile_for(chip, lambda *each: [fn(*args) for fn, args in zip(fns, each, strict=True)], *arguments)
    assert compiled.as_text().count('"tpu_custom_call"') == 4


def test_the_benchmark_plans_128k_tokens_in_bounded_memory():
    tracemalloc.start()
    try:
        ((row,),) = benchmark.long(32768, ["v5e"]).values()
        assert tracemalloc.get_traced_memory()[1] < 500 * 2**20
    finally:
        tracemalloc.stop()
    assert row["tokens"] == 2**17
