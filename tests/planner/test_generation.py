"""--eval-prompts in the plan: its key-value cache, and its file."""

import pytest

from megatron_lite import cli
from tests.arguments.support import run_listing_imports
from tests.planner.estimates import JOB, PP2, TP2, estimated_over_measured
from tests.planner.peaks import report_peak
from tests.support import launch, words

# Recomputed, so that the cache of 64 rows is far larger than a step's activations.
CACHE_BOUND = """
    --num-layers 8 --hidden-size 32 --micro-batch-size 1 --global-batch-size 1 --train-iters 1
    --recompute-granularity full --eval-iters 0 --eval-micro-batch-size 8 --eval-max-new-tokens 2
"""


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        pytest.param(2, TP2, marks=pytest.mark.slow),
        pytest.param(2, PP2, marks=pytest.mark.slow),
    ],
)
def test_the_estimate_is_that_of_the_prompts_with_the_largest_cache(tmp_path, ranks, layout):
    (path := tmp_path / "prompts.txt").write_text(("7 " * 14 + "\n") * 64)
    flags = f"{CACHE_BOUND} {layout} --eval-prompts {path}"
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.1)


def test_a_dry_run_checks_the_file_where_it_is_here(tmp_path, capsys):
    path = tmp_path / "prompts.jsonl"
    argv = words("pretrain", JOB, "--dry-run --eval-prompts", path)
    assert cli.main(argv) == 0 and "is not here, so it is not checked" in capsys.readouterr().out

    path.write_text('{"prompt": "a"}\n{"promt": "a"}\n')
    assert cli.main(argv) == 2 and 'prompts.jsonl:2: expected "prompt"' in capsys.readouterr().err

    path.write_text('{"prompt": "a"}\n{"instruction": "a"}\n')
    process, packages = run_listing_imports("pretrain_gpt.py", *argv[1:])
    assert "2 prompts" in process.stdout and packages.isdisjoint({"torch", "transformers"})
