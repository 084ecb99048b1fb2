"""--show-batch prints the batch that the run would train on."""

import json

import pytest

from megatron_lite import cli
from tests.support import TINY_JOB, golden, words

SINGLE_EPOCH = golden("gpt_samples")["cases"][0]["splits"]


def show(folder, *flags):
    metrics = folder / "samples.jsonl"
    files = "--metrics-file", metrics, "--data-cache-path", folder
    code = cli.main(words("pretrain", TINY_JOB, *files, *flags))
    return [json.loads(line) for line in metrics.read_text().splitlines()] if code == 0 else code


@pytest.mark.parametrize(
    "layout", ["", "--world-size 8 --tensor-model-parallel-size 2 --reset-attention-mask"]
)
def test_show_batch_prints_the_whole_global_batch(layout, tmp_path, capsys):
    expected = SINGLE_EPOCH["train"]["samples"][16:24]
    assert show(tmp_path, "--show-batch 3", layout) == [
        {"event": "sample", "tokens": sample[:-1], "labels": sample[1:]} for sample in expected
    ]
    first, *targets = map(str, expected[0])
    assert f"{first}[[{' '.join(targets)}]]" in capsys.readouterr().out


def test_show_batch_refuses_an_iteration_past_the_end(tmp_path, capsys):
    assert show(tmp_path, "--show-batch 7") == 2
    assert "--show-batch 7 is outside the run; give 1 to 6" in capsys.readouterr().err
