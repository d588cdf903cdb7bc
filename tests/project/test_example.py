"""examples/train.py, at a small size."""

import itertools
import re
import sys

import pytest
import torch

import torch_bsattn as bsa
from tests.support import xla_activity
from tests.support.isolated import LOOPBACK, ROOT, run_python

sys.path.insert(0, str(ROOT / "examples"))
import corpus
import train

pytestmark = pytest.mark.default_stack

SMALL = ["--length", "384", "--window", "48", "--layers", "1", "--heads", "2"]
TEXT = "Où est passé l'été ? Déjà les fenêtres gèlent, et le garçon rêve à Noël.\nÇa va mieux près du café.\n" * 4
RUSSIAN, JAPANESE = "Вечером шёл дождь, и мы остались дома.\n" * 4, "今日は雨なので、家で本を読みます。\n" * 4


def started(*flags):
    """(trainer, dense twin, batches), on documents so short that each sequence has several."""
    args = train.parse_arguments([*SMALL, *flags])
    documents = [line for line in (ROOT / "examples/model.py").read_bytes().split(b"\n\n") if line]
    return *train.build(args), corpus.batches(documents, args.batch, args.length, args.seed)


def test_the_loss_falls(capsys):
    train.main([*SMALL, "--device", "cpu", "--steps", "30", "--text", str(ROOT / "examples/train.py")])
    output = capsys.readouterr()
    first, last = map(float, re.search(r"loss (\S+) -> (\S+) in 30 steps, [\d,]+ tokens/s", output.out).groups())
    assert first > 5.4  # an even guess is log(257) = 5.55
    assert last < 3
    assert "the first 3 steps match the dense twin" in output.out
    assert "30/30" in output.err


@pytest.mark.release
@pytest.mark.parametrize("sizes", [[], ["--length", "2048", "--window", "2048"]], ids=["neighbours", "ring"])
def test_under_torchrun(sizes):
    launch = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    flags = [*SMALL, *sizes, "--device", "cpu", "--steps", "3", "--mesh", "sequence=2", "--text", "examples/train.py"]
    command = [*launch, "--local-addr", "127.0.0.1", "examples/train.py", *flags]
    output = run_python(f"from torch.distributed import run; run.main({command})", **LOOPBACK)
    assert output.count("the first 3 steps match the dense twin") == 1


def test_a_twin_with_another_mask_is_reported():
    trainer, twin, batches = started("--device", "cpu")
    twin.model.window //= 2
    first = list(itertools.islice(batches, 3))
    losses = [[side.step(*side.load(batch)).item() for batch in first] for side in (trainer, twin)]
    with pytest.raises(SystemExit, match="does not match the dense twin"):
        train.compare(*losses, bfloat16=False)


@pytest.mark.xla
@pytest.mark.release
def test_on_xla_the_first_steps_match_the_dense_twin_and_each_is_one_execution():
    import torch_xla

    trainer, twin, batches = started("--device", "xla")
    for batch in itertools.islice(batches, 3):
        assert (batch == corpus.START).sum(1).min() >= 1
        ours, theirs = (side.step(*side.load(batch)).item() for side in (trainer, twin))
        assert ours == pytest.approx(theirs, rel=1e-2 if trainer.bfloat16 else 1e-5)
    torch_xla.sync(wait=True)
    with xla_activity.recorded() as activity:
        for batch in itertools.islice(batches, 3):  # each has documents of its own
            trainer.step(*trainer.load(batch))
    assert activity == {"executions": 3}


@pytest.mark.xla
@pytest.mark.libtpu
def test_the_real_step_compiles_for_a_tpu():
    args = train.parse_arguments(["--check-tpu", "v5e"])
    trainer, _ = train.build(args)
    inputs = trainer.load(next(corpus.batches([TEXT.encode()], args.batch, args.length, args.seed)))
    report = bsa.check_tpu(lambda: trainer.step(*inputs), chip="v5e")
    assert args.length >= 2048
    assert trainer.bfloat16
    assert report.fits
    assert report.host_transfers == 0
    assert report.collectives == []
    assert sum("forward" in name for name in report.kernels) == args.layers
    assert sum("backward" in name for name in report.kernels) == args.layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_unicode_with_a_byte_order_mark_and_any_line_ends_gives_the_same_document(tmp_path, capsys, encoding, line_end):
    path = tmp_path / "text.txt"
    path.write_bytes(f"\ufeff{TEXT}{RUSSIAN}{JAPANESE}".replace("\n", line_end).encode(encoding))
    assert corpus.read_documents([path]) == [f"{TEXT}{RUSSIAN}{JAPANESE}".encode()]
    assert not capsys.readouterr().err


OTHER_ENCODINGS = {"cp1252": TEXT, "mac_roman": TEXT, "utf-16-le": TEXT, "cp1251": RUSSIAN, "shift_jis": JAPANESE}


@pytest.mark.parametrize(("encoding", "text"), OTHER_ENCODINGS.items(), ids=OTHER_ENCODINGS)
def test_another_encoding_is_refused_until_it_is_named_and_then_gives_the_same_document(tmp_path, text, encoding):
    """A guess would be wrong too often: charset_normalizer takes the first of these for Baltic."""
    path = tmp_path / "text.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match=r"text\.txt is not Unicode text.*--encoding"):
        corpus.read_documents([path])
    assert corpus.read_documents([path], corpus.encoding_flag(encoding)) == [text.encode()]


def test_the_default_corpus_is_read_whole_and_without_a_word(capsys):
    """Some of its files speak of other encodings."""
    paths = corpus.standard_library()
    assert corpus.read_documents(paths) == [path.read_bytes() for path in paths if path.read_bytes().strip()]
    assert not capsys.readouterr().err


def test_a_folder_stands_for_its_visible_text_files(tmp_path, capsys):
    for name, content in {"a.txt": b"one", "deep/b.md": b"two", ".git/c": b"no", "empty": b""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "picture.png").write_bytes(bytes(range(256)) * 4)
    assert corpus.read_documents([tmp_path]) == [b"one", b"two"]
    assert f"skipping a file: {tmp_path / 'picture.png'} is not" in capsys.readouterr().err


def test_documents_are_packed_end_to_end():
    (row,) = next(corpus.batches([b"ab", b"cde"], 1, 20, seed=0))
    ring = torch.tensor([corpus.START, *b"ab", corpus.START, *b"cde"]).repeat(4)
    assert any(row.tolist() == ring[first : first + 21].tolist() for first in range(7))


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b" \n", "found no text in"), (bytes(range(256)) * 4, "is not Unicode text")],
    ids=["missing", "blank", "binary"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as stop:
        train.main(["--text", str(path)])
    assert str(path) in str(stop.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "pass a whole number, 1 or more"),
        ("--length 2k", "got '2k'"),
        ("--encoding ansi-ish", "pass a name such as"),
        ("--encoding hex", "pass a name such as"),
        ("--lr nan", "pass a positive number"),
        ("--length 65536", "add --twin-steps 0"),
        ("--mesh 2x2", "as in batch=2,sequence=2"),
        ("--mesh batch=4", "pass a --batch that is a multiple of 4"),
        ("--mesh heads=2 --device cpu", "leave out --device cpu"),
    ],
)
def test_a_bad_flag_is_explained(flags, message, capsys):
    with pytest.raises(SystemExit):
        train.main(flags.split())
    assert message in capsys.readouterr().err
