"""nanoGPT's CPU run on character-level Tiny Shakespeare, whose published validation loss is 1.88.

Give it the input.txt of karpathy/char-rnn's data/tinyshakespeare, or JSON lines whose texts,
joined by blank lines, are that text. The last 10% is held out, and scored whole.

    python examples/tiny_shakespeare.py input.txt --output shakespeare-output

Further flags go to the trainer. Unlike nanoGPT's, its layer norms keep their biases, and it takes
shuffled windows that do not overlap where nanoGPT draws random offsets.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

FLAGS = """
    --num-layers 4 --num-attention-heads 4 --hidden-size 128
    --seq-length 64 --max-position-embeddings 64 --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 12 --global-batch-size 12 --train-iters 2000
    --lr 1e-3 --min-lr 1e-4 --lr-warmup-iters 100 --lr-decay-style cosine
    --adam-beta2 0.99 --weight-decay 0.1
    --log-interval 100 --eval-interval 1000 --full-validation
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("text", type=Path, help="a text file, or .jsonl")
    parser.add_argument("--output", type=Path, default=Path("shakespeare-output"), metavar="DIR")
    flags, more = parser.parse_known_args()
    try:
        text = read_text(flags.text)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{flags.text} cannot be read: {error}")

    # A character's id is its rank in the alphabet, which NullTokenizer takes as it is.
    ids = {character: str(rank) for rank, character in enumerate(sorted(set(text)))}
    tokenizer = ["--tokenizer-type", "NullTokenizer", "--vocab-size", str(len(ids))]
    cut = int(0.9 * len(text))
    flags.output.mkdir(parents=True, exist_ok=True)
    data = []
    for split, part in ("train", text[:cut]), ("valid", text[cut:]):
        prefix = flags.output / split
        prefix.with_suffix(".txt").write_text(" ".join(ids[character] for character in part))
        files = ["--input", f"{prefix}.txt", "--output-prefix", str(prefix)]
        run("tools/preprocess_data.py", *files, *tokenizer)
        data += [f"--{split}-data-path", f"{prefix}_text_document"]

    metrics = flags.output / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    run("pretrain_gpt.py", *FLAGS.split(), *tokenizer, *data, "--metrics-file", str(metrics), *more)
    scores = [r for r in map(json.loads, metrics.read_text().splitlines()) if r["event"] == "eval"]
    for score in scores[-1:]:
        print(f"validation loss {score['loss']:.4f} over {score['loss_tokens']:,} characters")


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".jsonl":
        return text
    return "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line.strip())


def run(script: str, *flags: str) -> None:
    if status := subprocess.run([sys.executable, ROOT / script, *flags]).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
