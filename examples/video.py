"""Runs diffusers' Wan pipeline with its own attention, then with a neighbourhood, and compares the two.

By default the model is tiny and untrained, so that a CPU runs it in a minute. Its difference then says nothing of
quality. For a real one, pass `--model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --frames 81 --steps 30` and an accelerator.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor

import torch_bsattn as bsa
from torch_bsattn import masks


def untrained(device: str) -> tuple[Any, dict[str, Any]]:
    """(a pipeline, its prompt)."""
    torch.manual_seed(0)
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, text_dim=32, ffn_dim=256, num_layers=2)
    scheduler = FlowMatchEulerDiscreteScheduler()
    pipeline = WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model)
    return pipeline, {"prompt_embeds": torch.randn(1, 8, 32).to(device), "guidance_scale": 1.0}


def denoised(pipeline: Any, steps: int, **options: Any) -> tuple[Tensor, float]:
    """(the video's latents, seconds). A first run of one step compiles what is needed."""
    for count in (1, steps):
        start, generator = time.perf_counter(), torch.Generator().manual_seed(0)
        latents = pipeline(num_inference_steps=count, generator=generator, output_type="latent", **options).frames.cpu()
    return latents.float(), time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a Wan pipeline's name or folder")
    parser.add_argument("--prompt", default="A cat walks through tall grass.")
    parser.add_argument("--device", default="cpu")
    for name, default in (("frames", 45), ("height", 480), ("width", 832), ("steps", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--window", type=int, nargs=3, default=(7, 15, 15), help="in tokens: frames, height, width")
    args = parser.parse_args(argv)

    if args.model:
        pipeline, prompt = WanPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16), {"prompt": args.prompt}
    else:
        pipeline, prompt = untrained(args.device)
    pipeline.to(args.device).set_progress_bar_config(leave=False)
    options = {"num_frames": args.frames, "height": args.height, "width": args.width, **prompt}

    dense, dense_seconds = denoised(pipeline, args.steps, **options)
    bsa.diffusers.apply(pipeline.transformer, lambda grid: masks.neighborhood(grid, args.window))
    sparse, seconds = denoised(pipeline, args.steps, **options)

    difference = ((sparse - dense).norm() / dense.norm()).item()
    print(f"its own attention  {dense_seconds:6.1f} s")
    print(f"a neighbourhood    {seconds:6.1f} s, {dense_seconds / seconds:.1f} times as fast")
    print(f"The latents differ by {difference:.2%} of their norm.")
    return difference


if __name__ == "__main__":
    main()
