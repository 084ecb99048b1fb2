"""How long --help and --dry-run take, from the command to its exit."""

import argparse
import statistics
import subprocess
import sys
import time

LLAMA_70B = """
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear
    --untie-embeddings-and-output-weights --bf16 --micro-batch-size 1 --global-batch-size 2048
    --tokenizer-type NullTokenizer --vocab-size 128256 --tensor-model-parallel-size 8
    --pipeline-model-parallel-size 4 --dry-run
"""
SEARCH = f"{LLAMA_70B} --gpu-memory-gb 80"
CASES = {
    "`--help`": "--help",
    "`--dry-run`, 70B on 512 ranks": f"{LLAMA_70B} --world-size 512",
    "with the search for layouts, 1,024 ranks": f"{SEARCH} --world-size 1024",
    "with the search for layouts, 16,384 ranks": f"{SEARCH} --world-size 16384",
}


def seconds(flags: str) -> float:
    command = [sys.executable, "-m", "megatron_lite", "pretrain", *flags.split()]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    print(f"| Command | Seconds (median of {repeats}) |\n|---|---|")
    for name, flags in CASES.items():
        print(f"| {name} | {statistics.median(seconds(flags) for _ in range(repeats)):.2f} |")


if __name__ == "__main__":
    main()
