"""Random mask and score functions, held to torch through attention's output and gradients.

`python -m tests.support.random_functions 300` tries them for that many seconds, and prints the counts. They are
written as source, so that torch.compile can trace them and a failure can be read.
`n`, `x` and `flag` are Python numbers.
"""

import collections
import random
import re
import sys
import time

import torch
import torch.nn.functional as F

import torch_bsattn as bsa
from tests.support.inside import lowered
from tests.support.mask_mods import dense, on_dense
from tests.support.reference import assert_as_accurate, dense_attention, inputs, with_gradients
from torch_bsattn import masks
from torch_bsattn._mask.flex import lowering, record
from torch_bsattn._mask.operands import Sizes, prepare

SIZES = Sizes(2, 4, 24, 40)  # a function for each head
NUMBERS = [(3, 0.3, True), (7, 2.5, False)]

# A capital stands for one of its forms: Boolean, Integer, Wrapping int32, Real, Double, Tame and Score. A real may
# be huge or undefined, so it is read only at an edge. A tame one is near 1, so rounding moves it little.
LEAVES = {
    "B": ["(j <= i)", "valid[b, j]", "(ids[b, i] == ids[b, j])", "(ids[b, j] != n)", "(i - j <= n)", "(n > j - i)"],
    "I": ["i", "j", "(i - j)", "(7 * i - 3 * j)", "(i - j).abs()", "(b + h + j)", "ids[b, i]", "(huge[i] - huge[j])"],
    "W": ["words[i]", "words[j]", "(i - j).int()"],
    "R": ["(i - j).float()", "(i - j).abs().float()", "tenths[i]", "tenths[j]", "(tenths[i] - tenths[j])", "odd[j]"],
    "D": ["(times[i] - times[j])", "(i - j).double()", "(tenths[i].double() * j)"],
    "T": ["tenths[j]", "slopes[h]", "((i - j) / 16)", "(times[i] - times[j]).float()", "(halves[j] * (i - j) / 9)"],
    "S": ["s"],
}
FORMS = {
    "B": [
        *(f"({kind} {op} {kind})" for kind in "IIRW" for op in ("<", ">=", "==")),
        *("(I != n)", "(n == I)", "(n <= I)", "(R > x)", "(x >= R)", "(R > 0)", "(D <= x)", "(D < D)", "(W < 0)"),
        *("(B & B)", "(B | B)", "(B ^ B)", "(~B)", "(B != flag)", "(flag & B)", "(I % 3 == 0)", "(I & 4).bool()"),
        *("(tiny[i] * tiny[j] > 0)", "(bytes[i] + bytes[j] < I)", "torch.stack([B, B]).any()", "R.bool()"),
    ],
    "I": [
        *("(I + I)", "(I - I)", "(n - I)", "(I * n)", "(I // n)", "(I % -n)", "(I // (h + 2))", "(I >> n)", "(I ^ I)"),
        *("I.abs()", "I.clamp(-9, n)", "torch.minimum(I, I)", "torch.where(B, I, I)", "torch.fmod(I, 5)", "B.long()"),
        *(
            "R.long()",
            "(R / 41).long()",
            "(R * 1e8).long()",
            "D.long()",
            "W.long()",
            "aliased(I + 1)",
            "ids[b, I % 40]",
        ),
        "((R.abs() / 8).log() / 4.605170185988092 * 8).long()",
        *("(R.abs() + 1).log2().long()", "R.abs().sqrt().long()", "(R.abs() ** 0.25).int()"),
    ],
    "W": [
        "(W + W)",
        "(W * 31)",
        "W.abs()",
        "(-W)",
        "(W ^ W)",
        "(W >> n)",
        "(W << n)",
        "(W // n)",
        "I.int()",
        "R.int()",
    ],
    "R": [
        *("(R + R)", "(R - x)", "(R * R)", "(R * x)", "(R / x)", "(x / R)", "(R / R)", "(R / 3)", "(R ** 2)", "(-R)"),
        *(
            "R.floor()",
            "R.ceil()",
            "R.trunc()",
            "R.sign()",
            "(R % x)",
            "(R // x)",
            "R.clamp(min=x)",
            "R.relu()",
        ),
        *("torch.where(B, R, R)", "torch.maximum(R, R)", "D.float()", "W.float()", "R.half().float()"),
        *("(R.bfloat16() * x).float()", "(R.bfloat16() + halves[i]).float()", "(I % 1000 * 0.1)"),
        "R.div(x, rounding_mode='trunc')",
    ],
    "D": ["(D + D)", "(D * x)", "(D / 0.037)", "(D - 0.1)", "D.abs()", "D.floor()", "(D % x)", "torch.where(B, D, D)"],
    "T": [
        *("B.float()", "(I % 7 / 4)", "(W % 5 * 0.25)", "table[h, I % 8]", "table[h, I.clamp(0, 7)]", "(T * x)"),
        *("torch.where(B, T, T)", "T.tanh()", "T.abs().log1p()", "(-T.abs()).exp()", "T.clamp(-1, 1)", "(T - T)"),
    ],
    "S": [
        *("(S + T)", "(T - S)", "(S * T.tanh())", "(S * x)", "(S / n)", "(S - S)", "(S * S.sigmoid())", "S.tanh()"),
        *(
            "S.abs()",
            "S.relu()",
            "S.clamp(min=0)",
            "S.clamp(-x, x)",
            "S.clamp_max(T * 0)",
            "torch.maximum(S, T)",
            "F.softplus(S)",
        ),
        *("F.silu(S)", "F.leaky_relu(S, x)", "torch.where(B, S, S)", "S.masked_fill(B, x)", "(S + S.detach())"),
        *("gated(S)", "nudged(S * 1)", "aliased(S * 1)", "(S.double() + times[i] - times[j]).to(s.dtype)"),
        "(S if flag else -S)",
    ],
}


def gated(s):
    with torch.no_grad():
        gate = s.sigmoid()
    return s * gate


def nudged(s):
    with torch.no_grad():
        s *= 0.5
    return s


def aliased(x):
    x.to(x.dtype).add_(1)
    return x


def _names():
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape or (40,), generator=generator)

    def among(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype)[integers(0, len(values))]

    return {
        "valid": integers(0, 4, 2, 40) > 0,
        "ids": integers(-2, 8, 2, 40),
        "huge": integers(-(2**63), 2**63 - 1) >> integers(0, 3) * 31,
        "words": among(-(2**31), 2**31 - 1, -9, 0, 12345678, 3, dtype=torch.int32),
        "bytes": integers(0, 256).to(torch.uint8),
        "tenths": integers(0, 12) * 0.1,
        "odd": among(torch.inf, -torch.inf, torch.nan, 0, 3e9, -1e19, 41, -0.5),
        "tiny": among(1e-20, -1e-21, 0, 1e-30, 1),
        "times": 1.7e9 + integers(0, 40).double() * 0.037,
        "halves": (integers(1, 30) / 31).bfloat16(),
        "slopes": torch.tensor([0.5, 0.3, -0.1, 1.1]),
        "table": torch.randn(4, 8, generator=generator),
        **{"torch": torch, "F": F, "gated": gated, "nudged": nudged, "aliased": aliased},
    }


NAMES = _names()


def written(rng, kind, depth):
    form = rng.choice(FORMS[kind] if depth > 0 else LEAVES[kind])
    return re.sub(r"\b[BIWRDTS]\b", lambda part: written(rng, part[0], depth - rng.choice([1, 1, 1, 2])), form)


def builder(kind, sources):
    """A function from the Python numbers to a mask_mod ("B") or a score_mod ("S") with one source for each head."""
    cast = ".to(s.dtype)" * (kind == "S")
    body = sources[-1] + cast
    for head, source in enumerate(sources[:-1]):
        body = f"torch.where(h == {head}, {source}{cast}, {body})"
    return eval(f"lambda n, x, flag: lambda {'s, ' * (kind == 'S')}b, h, i, j: {body}", NAMES)


def is_refused(kind, source, numbers):
    function, cpu = builder(kind, [source])(*numbers), torch.device("cpu")
    try:
        if kind == "B":
            lowered(masks.from_mask_mod(function), SIZES)
        else:  # a call would compile each candidate
            text, operands = record.score_mod(function, cpu, needs_gradient=True)
            lowering.lower([text], prepare(operands, SIZES, cpu), SIZES, cpu)
    except (ValueError, TypeError) as error:
        if not re.search("which the kernels cannot do|whose gradient it has stopped", str(error)):
            raise
        return True
    return False


def wrong_heads(kind, sources, numbers, compiled):
    """The sources that differ from torch, for any of `numbers`, with how."""
    build = builder(kind, sources)
    tensors = inputs(*SIZES, width=8)
    tensors[0][:, :, 0] = 0  # scores of exactly 0 lie on the kinks

    def attend(query, key, value, n, x, flag):
        function = build(n, x, flag)
        given = {"attn_mask": masks.from_mask_mod(function)} if kind == "B" else {"score_mod": function}
        return bsa.block_sparse_attention(query, key, value, return_lse=True, **given)

    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    wrong = {}
    for each in numbers:
        torchs = {"allowed": dense(build(*each), SIZES)} if kind == "B" else {"modify": on_dense(build(*each))}
        got = with_gradients(lambda *leaves: attend(*leaves, *each), tensors)  # noqa: B023
        exact, plain = (
            with_gradients(lambda *leaves: dense_attention(*leaves, **torchs), [x.to(dtype) for x in tensors])  # noqa: B023
            for dtype in (torch.float64, torch.float32)
        )
        for head, source in enumerate(sources):
            try:
                for name, *results in zip(("out", "lse", "dq", "dk", "dv"), got, exact, plain, strict=True):
                    assert_as_accurate(name, *(x[:, head] for x in results), torch.float32)
            except AssertionError as error:
                wrong[source] = f"with {each}: {error}"
    return wrong


def trial(seed, kind, compiled):
    """(the counts, the wrong functions) of one call's functions."""
    rng, counts, sources = random.Random(f"{seed} {kind} {compiled}"), collections.Counter(), []
    numbers = NUMBERS if compiled else [rng.choice(NUMBERS)]
    while len(sources) < SIZES.heads:
        source = written(rng, kind, 2 if compiled else rng.choice([3, 4]))
        if kind == "S":
            source = f"({source} + {written(rng, 'T', 2 if compiled else 3)})"
        if any(is_refused(kind, source, each) for each in numbers):
            counts["refused"] += 1
        else:
            sources.append(source)
    wrong = wrong_heads(kind, sources, numbers, compiled)
    return counts + collections.Counter(equal=len(sources) - len(wrong), wrong=len(wrong)), wrong


def main(seconds, seed=100):
    totals, end = collections.defaultdict(collections.Counter), time.process_time() + seconds
    while time.process_time() < end:
        for kind in "BS":
            compiled = seed % 8 == 0
            counts, wrong = trial(seed, kind, compiled)
            totals["mask_mod" if kind == "B" else "score_mod", "compiled" if compiled else "eager"] += counts
            for source, how in wrong.items():
                print(f"seed {seed}: {source}\n    {how}", flush=True)
        seed += 1
    for key, counts in sorted(totals.items()):
        print(*key, f"tried {counts.total()}", *(f"{name} {counts[name]}" for name in ("equal", "refused", "wrong")))
    return any(counts["wrong"] for counts in totals.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
