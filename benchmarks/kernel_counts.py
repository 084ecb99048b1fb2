"""Kernels and bytes of a layer and of a step on the CUDA path, counted with no GPU.

These are counts, not speeds. The real training loop runs on `meta` tensors, in bf16, with one
microbatch and the `local` kernels (see `benchmarks.tracing`). To compare with another version:

    git worktree add ../baseline REVISION
    python -m benchmarks.kernel_counts --baseline ../baseline
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.contenders import GPT2, LLAMA, QWEN_MOE, TINY, Shape
from benchmarks.harness import ROOT, print_table
from benchmarks.tracing import Kernel

PRODUCTS, ATTENTION = "products", "attention"
ELEMENTWISE, LOSS, OPTIMIZER = REST = ("elementwise and norms", "loss", "optimizer")
PRODUCT_KERNELS = (
    "mm",
    "addmm",
    "addmm_",
    "bmm",
    "baddbmm",
    "_addmm_activation",
    "_scaled_mm",
    "_grouped_mm",
)


@dataclass(frozen=True)
class Case:
    shape: Shape
    dropout: float = 0.0

    @property
    def name(self) -> str:
        return self.shape.name + f", dropout {self.dropout}" * bool(self.dropout)

    def flags(self, layers: int) -> str:
        return f"""{replace(self.shape, layers=layers).flags} --bf16 --transformer-impl local
            --hidden-dropout {self.dropout} --attention-dropout {self.dropout}"""


CASES = {
    "gpt2": Case(GPT2),
    "gpt2-dropout": Case(GPT2, dropout=0.1),
    "llama": Case(LLAMA),
    "moe": Case(QWEN_MOE),
    "tiny": Case(TINY),
}


@dataclass(frozen=True)
class Counts:
    """Launches and bytes, each by part and kernel name."""

    launches: Counter[tuple[str, str]]
    bytes: Counter[tuple[str, str]]

    def total(self, parts: Iterable[str]) -> tuple[int, int]:
        keys = [key for key in self.launches if key[0] in parts]
        return sum(self.launches[key] for key in keys), sum(self.bytes[key] for key in keys)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES][:-1])
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another source tree")
    parser.add_argument("--list", action="store_true", help="also list the kernels by name")
    args = parser.parse_args(argv)
    if args.baseline and not (args.baseline / "megatron_lite" / "__init__.py").is_file():
        parser.error(f"--baseline {args.baseline} has no megatron_lite; give a checkout's root.")

    cases = [CASES[name] for name in args.cases]
    trees = {"Baseline": args.baseline} if args.baseline else {}
    results = {}
    for name, tree in (trees | {"This": ROOT}).items():
        has_experts = (tree / "megatron_lite" / "model" / "moe").is_dir()
        known = [case for case in cases if has_experts or not case.shape.experts]
        results[name] = dict(zip(known, measure(tree, known), strict=True))
    for case in cases:
        for scope in ("layer", "step"):
            print(f"{case.name}, {case.shape.batch} x {case.shape.seq_length}: one {scope}\n")
            columns = {name: of[case][scope] for name, of in results.items() if case in of}
            print_summary(columns)
            if args.list:
                print_kernels(columns)


def measure(tree: Path, cases: Sequence[Case]) -> list[dict[str, Counts]]:
    """Each case's "step", and its "layer": what the second layer adds to forward and backward."""
    traces = iter(trace(tree, [c.flags(n) for c in cases for n in (1, 2, c.shape.layers)]))
    results = []
    for case in cases:
        one, two, step = (count(next(traces), case.shape.vocabulary) for _ in range(3))
        launches, moved = two.launches - one.launches, two.bytes - one.bytes
        layer = Counter({key: n for key, n in launches.items() if key[0] != OPTIMIZER})
        results.append({"layer": Counts(layer, moved), "step": step})
    return results


def trace(tree: Path, jobs: Sequence[str]) -> list[list[Kernel]]:
    """The kernels of one step of each job, from a process that imports `tree`'s package."""
    with tempfile.TemporaryDirectory() as cache:
        jobs = [f"{job} --data-cache-path '{cache}'" for job in jobs]
        command = [sys.executable, "-m", "benchmarks.tracing", str(tree.resolve()), *jobs]
        process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(f"error: {tree} could not be traced; the reason is above.")
    return [[Kernel(**kernel) for kernel in json.loads(x)] for x in process.stdout.splitlines()]


def count(step: Sequence[Kernel], vocabulary: int) -> Counts:
    """Sort a step's kernels into parts by their order, which needs no names from the source tree.

    The model runs from the first kernel that reads ids to the last one of backward, and the
    optimizer is what lies outside. The loss lies between the products with the output matrix.
    """
    start = min(i for i, kernel in enumerate(step) if kernel.reads_ids)
    end = max(i for i, kernel in enumerate(step) if kernel.in_backward)
    output = [i for i, k in enumerate(step) if k.name in PRODUCT_KERNELS and vocabulary in k.sizes]
    counts = Counts(Counter(), Counter())
    for i, kernel in enumerate(step):
        if kernel.name in PRODUCT_KERNELS:
            part = PRODUCTS
        elif "attention" in kernel.name or "attn" in kernel.name:
            part = ATTENTION
        elif output[0] < i < output[-1]:
            part = LOSS
        else:
            part = ELEMENTWISE if start <= i <= end else OPTIMIZER
        counts.launches[part, kernel.name] += 1
        counts.bytes[part, kernel.name] += kernel.bytes
    return counts


def print_summary(columns: dict[str, Counts]) -> None:
    groups: dict[str, Sequence[str]] = {part: [part] for part in (PRODUCTS, ATTENTION, *REST)}
    rows = []
    for name, parts in (groups | {"outside products and attention": REST}).items():
        totals = [counts.total(parts) for counts in columns.values()]
        if any(launches for launches, _ in totals):
            cells = [cell for n, moved in totals for cell in (f"{n:,}", f"{moved / 1e6:,.0f}")]
            before, after = totals[0][1], totals[-1][1]
            change = f"{after / before - 1:+.1%}" if before else ""
            rows.append([name, *cells, *[change] * (len(columns) > 1)])
    print_table(["Part", *_headings(columns), *["Change in bytes"] * (len(columns) > 1)], rows)


def print_kernels(columns: dict[str, Counts]) -> None:
    keys = sorted({key for counts in columns.values() for key in counts.launches})
    rows = [
        [*key, *(x for c in columns.values() for x in (c.launches[key], round(c.bytes[key] / 1e6)))]
        for key in keys
    ]
    print_table(["Part", "Kernel", *_headings(columns)], rows)


def _headings(trees: Iterable[str]) -> list[str]:
    return [f"{tree}: {unit}" for tree in trees for unit in ("kernels", "MB")]


if __name__ == "__main__":
    main()
