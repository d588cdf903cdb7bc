"""Give a pretrained dense model a sliding window and a few global tokens, and fine-tune it on packed text.

Prints the held-out perplexity on transformers' eager attention, on ours with the model's own mask, which
must be the same, and on the sparse pattern before and after tuning.

`--save FOLDER` keeps the tuned model with its pattern, and `--model FOLDER --evaluate` gives its perplexity again.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import corpus
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_bsattn as bsa
from torch_bsattn import masks

IGNORED = -100  # transformers' label for a token that is not scored


class Row(NamedTuple):
    """Documents laid end to end, [1, length]. The positions start again at each one."""

    input_ids: Tensor
    position_ids: Tensor


def language_reference() -> list[str]:
    """The topics of Python's `help()`. Some quote others whole, so each paragraph is kept only once."""
    seen: set[str] = set()
    documents = []
    for text in sorted(topics.values(), key=len):
        paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
        documents.append("\n".join(paragraph for paragraph in paragraphs if paragraph not in seen))
        seen.update(paragraphs)
    return [document for document in documents if document]


def pack(texts: Sequence[str], tokenizer: Any, length: int) -> list[Row]:
    """A document that a row cuts goes on in the next as a new one."""
    rows, tokens, positions = [], [], []
    for document in tokenizer(list(texts), verbose=False)["input_ids"]:
        while document:
            piece, document = document[: length - len(tokens)], document[length - len(tokens) :]
            tokens += piece
            positions += range(len(piece))
            if len(tokens) == length:
                rows.append(Row(torch.tensor([tokens]), torch.tensor([positions])))
                tokens, positions = [], []
    return rows


def loss_of(model: Any, row: Row, dense_mask: bool = False) -> Tensor:
    """Our attention finds the documents from the positions. Eager attention needs them as a dense mask."""
    input_ids, position_ids = (part.to(model.device) for part in row)
    mask = None
    if dense_mask:
        ids = (position_ids == 0).cumsum(1)
        allowed = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
        mask = torch.where(allowed, 0.0, torch.finfo(torch.float32).min)
    labels = input_ids.masked_fill(position_ids == 0, IGNORED)
    return model(input_ids, attention_mask=mask, position_ids=position_ids, labels=labels, use_cache=False).loss


def end_step(model: Any) -> None:
    if model.device.type == "xla":
        import torch_xla

        torch_xla.sync()


@torch.no_grad()
def perplexity(model: Any, implementation: str, rows: Sequence[Row]) -> float:
    model.eval().set_attn_implementation(implementation)
    total, count = 0.0, 0
    for row in rows:
        loss, scored = loss_of(model, row, implementation == "eager"), int(row.position_ids.count_nonzero())
        end_step(model)
        total, count = total + loss.item() * scored, count + scored
    return math.exp(total / count)


def tune(model: Any, implementation: str, rows: Sequence[Row], steps: int, lr: float) -> None:
    model.train().set_attn_implementation(implementation)
    optimizer = torch.optim.AdamW(model.parameters(), lr, capturable=model.device.type == "xla")
    for step in tqdm(range(steps), "tuning", disable=None):
        loss_of(model, rows[step % len(rows)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_step(model)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, nargs="+", help="files or folders (default: Python's help topics)")
    parser.add_argument("--encoding", type=corpus.encoding_flag, help="of the files (default: UTF-8, UTF-16 or UTF-32)")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda", "xla"))
    parser.add_argument("--backend", default="auto", choices=("auto", "pallas_tpu", "pallas_gpu", "xla"))
    parser.add_argument("--length", type=positive, default=512, help="tokens in a row")
    parser.add_argument("--window", type=positive, default=64, help="keys, with the query's own")
    parser.add_argument("--global-tokens", type=positive, default=4, help="at the start of each document")
    parser.add_argument("--steps", type=positive, default=24, help="of one row each")
    parser.add_argument("--eval-rows", type=positive, default=8)
    parser.add_argument("--lr", type=float, default=5e-5)
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--save", type=Path, help="a folder for the tuned model")
    ending.add_argument("--evaluate", action="store_true", help="only print the model's perplexity, as it was saved")
    args = parser.parse_args()
    if args.save and args.save.is_file():
        parser.error(f"{args.save} is a file; pass a folder to --save.")
    if not 0 < args.lr < math.inf:
        parser.error(f"--lr is {args.lr}; pass a positive number.")
    if args.length < 2:
        parser.error("a row of one token has nothing to predict; pass a --length of 2 or more.")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --device cpu.")
    if args.device == "xla" and importlib.util.find_spec("torch_xla") is None:
        parser.error("--device xla needs torch_xla; install the xla extra.")

    pattern = masks.sliding_window(left=args.window - 1) | masks.global_tokens(args.global_tokens)
    bsa.hf.register(backend=args.backend)
    bsa.hf.register(pattern, name="bsattn_sparse", backend=args.backend)
    try:
        documents = corpus.read_documents(args.text, args.encoding) if args.text else []
        texts = [document.decode() for document in documents] or language_reference()
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model).float()
        as_saved = model.config._attn_implementation
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.length > (longest := getattr(model.config, "max_position_embeddings", args.length)):
        parser.error(f"{args.model} has positions for {longest} tokens; pass a --length up to that.")
    generator = random.Random(0)
    generator.shuffle(texts)
    rows = pack(texts, tokenizer, args.length)
    if len(rows) <= args.eval_rows:
        parser.error(f"the text fills {len(rows)} rows; pass more, or a lower --length or --eval-rows.")
    held_out, training = rows[: args.eval_rows], rows[args.eval_rows :]
    generator.shuffle(training)
    if args.device == "xla":
        import torch_xla  # noqa: F401 - it provides the device
    model.to(args.device).tie_weights()  # a move to xla unties them
    torch.manual_seed(0)

    def report(label: str, implementation: str) -> float:
        value = perplexity(model, implementation, held_out)
        print(f"{label:<44}{value:10.4f}", flush=True)
        return value

    count = sum(int((row.position_ids == 0).sum()) for row in held_out)
    print(f"{args.model}: perplexity on {len(held_out)} rows of {args.length} tokens, {count} documents")
    if args.evaluate:
        has_pattern = as_saved.startswith("torch_bsattn")
        report("the saved pattern" if has_pattern else "the model's own mask", as_saved if has_pattern else "bsattn")
        return
    eager, ours = report("eager", "eager"), report("bsattn, the model's own mask", "bsattn")
    if not math.isclose(eager, ours, rel_tol=1e-4):
        sys.exit("those two should be equal")
    report(f"window of {args.window} and {args.global_tokens} global tokens", "bsattn_sparse")
    tune(model, "bsattn_sparse", training, args.steps, args.lr)
    report(f"the same after {args.steps} steps", "bsattn_sparse")
    if args.save:
        model.cpu().tie_weights()
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
        model.to(args.device)
    report("the tuned weights with the model's own mask", "bsattn")


if __name__ == "__main__":
    main()
