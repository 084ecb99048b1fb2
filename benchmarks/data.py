"""The data path: building an index, and preprocessing against the bare tokenizer.

    python -m benchmarks.data [--scale] [--tiny]

The corpus is Python's help topics with their words shuffled, and the tokenizer a byte-level BPE
trained on them. Preprocessing is timed as a whole command, start-up and disk included; the
tokenizer is timed on texts that are already in memory, on the same cores.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import ByteLevelBPETokenizer

from megatron_lite.config import TokenizerConfig
from megatron_lite.data import blend
from megatron_lite.data.pretrain.gpt_dataset import GPTDataset
from megatron_lite.data.pretrain.splits import DatasetSplit, MockDataset
from megatron_lite.data.tokenizers import load_tokenizer

MB = 10**6

# A child's peak memory starts at its parent's, so the command is started from a small process.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", action="store_true", help="preprocess 100 MB, then 1 GB")
    parser.add_argument("--tiny", action="store_true", help="a trial at a hundredth of the size")
    flags = parser.parse_args()
    shrink = 100 if flags.tiny else 1
    os.environ["RAYON_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(
            topics.values(), 8192, special_tokens=["<|endoftext|>"], show_progress=False
        )
        trained.save_model(name)
        if flags.scale:
            report_scale(folder, [100 * MB // shrink, 1000 * MB // shrink])
        else:
            print("| Measure | Result |\n|---|---|")
            report_index(folder, 10**7 // shrink)
            report_preprocessing(folder, 40 * MB // shrink)


def report_index(folder: Path, samples: int) -> None:
    dataset = MockDataset(50257, 50256)
    split = DatasetSplit(dataset, range(len(dataset.lengths)), folder)
    for what in ("built and cached", "from the cache"):
        started = time.perf_counter()
        GPTDataset(split, 4096, samples, 1234).read(0, 50257)
        seconds = time.perf_counter() - started
        print(f"| Index of {samples:,} samples of 4,096 tokens, {what} | {seconds:.2f} s |")
    started = time.perf_counter()
    blend.samples_per_dataset(blend.normalize_weights(1 / np.arange(1.0, 11)), samples)
    print(f"| Walk of a blend of 10 sources over as many | {time.perf_counter() - started:.2f} s |")


def report_preprocessing(folder: Path, size: int) -> None:
    corpus = write_corpus(folder, size)
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = load_tokenizer(TokenizerConfig("GPT2BPETokenizer", *files))
    tokenizing, preprocessing = [], []
    for _ in range(2):
        started = time.perf_counter()
        for start in range(0, len(texts), 1000):
            tokenizer.encode_batch(texts[start : start + 1000])
        tokenizing.append(time.perf_counter() - started)
        preprocessing.append(preprocess(folder, corpus)[0])
    ceiling, rate = (size / MB / min(seconds) for seconds in (tokenizing, preprocessing))
    print(f"| The tokenizer's batch call on {size / MB:g} MB | {ceiling:.1f} MB/s |")
    print(f"| Preprocessing the same | {rate:.1f} MB/s, {rate / ceiling:.0%} of that |")


def report_scale(folder: Path, sizes: list[int]) -> None:
    print("| Corpus | Preprocessing | Rate | Peak memory of a process |\n|---|---|---|---|")
    for size in sizes:
        seconds, peak = preprocess(folder, write_corpus(folder, size))
        rate = size / MB / seconds
        print(f"| {size / MB:,g} MB | {seconds:.1f} s | {rate:.1f} MB/s | {peak / MB:.0f} MB |")


def write_corpus(folder: Path, size: int) -> Path:
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    texts = (" ".join(rng.choices(words, k=rng.randint(50, 1000))) for _ in range(2000))
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts]
    with (path := folder / "corpus.jsonl").open("wb") as file:
        while size > 0:
            size -= file.write(rng.choice(lines))
    return path


def preprocess(folder: Path, corpus: Path) -> tuple[float, int]:
    """The seconds that the command takes, and the peak bytes of its largest process."""
    command: list[str | Path] = [sys.executable, "-m", "megatron_lite", "preprocess"]
    command += ["--input", corpus, "--output-prefix", folder / "corpus", "--append-eod"]
    command += ["--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt"]
    command += ["--log-interval", str(10**9)]
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", _MEASURE, *command]).split()
    return float(seconds), 1024 * int(kibibytes)


if __name__ == "__main__":
    main()
