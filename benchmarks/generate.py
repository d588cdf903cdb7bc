"""Tokens a second of a transformers model on the CPU, under a sparse pattern and under `sdpa`.

    python -m benchmarks.generate [--contexts 100 6000] [--model HuggingFaceTB/SmolLM2-135M]

The pattern is 4 global tokens and a window of 256. `sdpa` attends to every key. The prompt's own time is left out.
"""

from __future__ import annotations

import argparse
import copy
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import torch_bsattn as bsa
from benchmarks.contenders import torch_peers as peers
from torch_bsattn import masks

TOKENS = 20


@torch.no_grad()
def tokens_a_second(model: Any, context: int, repeats: int) -> dict[str, float]:
    prompt = torch.randint(model.config.vocab_size, (1, context), generator=torch.manual_seed(0))
    model.set_attn_implementation("sdpa")
    filled = model(prompt[:, :-1], past_key_values=DynamicCache(), logits_to_keep=1).past_key_values
    best = {"sparse": 0.0, "sdpa": 0.0}
    for _ in range(repeats + 1):  # the first turn compiles
        for name in best:
            model.set_attn_implementation(name)
            cache, start = copy.deepcopy(filled), time.perf_counter()
            lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, **lengths)
            best[name] = max(best[name], TOKENS / (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 6000])
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    if min(args.contexts) < 2 or args.repeats < 1:
        parser.error("pass --contexts of 2 or more, and --repeats of 1 or more.")
    bsa.hf.register(masks.sliding_window(left=255) | masks.global_tokens(4), name="sparse")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.generation_config.update(do_sample=False, pad_token_id=0)
    speeds = {context: tokens_a_second(model, context, args.repeats) for context in args.contexts}
    print(peers.table([{"context": n, **x, "x_sdpa": x["sparse"] / x["sdpa"]} for n, x in speeds.items()]))


if __name__ == "__main__":
    main()
