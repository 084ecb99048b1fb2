"""A fine-tune that the first release began, on rows that it misread, resumes in its own order.

That release made the sample, from the files of `write_chats` and the flags of `run`, with
`--exit-interval 2`. It is never remade.
"""

import json
from pathlib import Path

import pytest

import megatron_lite
from tests.checkpoint.samples import MODEL, write_inputs
from tests.checkpoint.support import copied
from tests.data.sft.chats import write_rows

CHECKPOINT = Path(__file__).parent / "version_1_chats"
PLAN = """
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --global-batch-size 2
    --chat-template open.jinja --data-path chats.jsonl --skip-bad-rows --train-epochs 2 --lr 0.01
    --log-interval 1 --save-interval 2 --metrics-file metrics.jsonl --data-cache-path cache
"""
UNTERMINATED = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
# A reply of 2**n letters gives row n a number of targets that shows in any sum.
ROWS = [{"prompt": "?", "completion": "a" * 2**n} for n in range(6)]
ROWS[1]["label"] = False
ROWS[3] = {"prompt": "?", "completion": [{"role": "assistant", "content": "a" * 8, "loss": False}]}
ROWS.insert(2, {"text": "skipped then"})
RELEASED_TARGETS = [40, 10, 5, 48]  # of the steps after the sample, when the release ran on


def run(folder, *flags):
    argv = [*MODEL.split(), *PLAN.split(), "--save", str(folder), "--load", str(folder), *flags]
    megatron_lite.finetune(argv)
    records = map(json.loads, Path("metrics.jsonl").read_text().splitlines())
    return [record["loss_tokens"] for record in records if record["event"] == "train"]


def write_chats():
    write_inputs()
    write_rows(Path("chats.jsonl"), ROWS)
    Path("open.jinja").write_text(UNTERMINATED)


@pytest.mark.parametrize("stops", [[], [3]], ids=["at once", "stopped again"])
def test_each_row_keeps_its_batch_and_the_changes_are_named(tmp_path, monkeypatch, capsys, stops):
    monkeypatch.chdir(tmp_path)
    write_chats()
    folder = copied(CHECKPOINT, tmp_path)
    for stop in stops:
        run(folder, "--exit-interval", str(stop))
    kept = [total & ~(2**1 | 2**3) for total in RELEASED_TARGETS]
    # Each reply gains an EOS. One batch has lost both its rows, so the last is of a third epoch.
    assert run(folder)[:-1] == [total + total.bit_count() for total in kept if total]
    assert (
        "its targets in chats.jsonl are corrected from here on: the chat template gives 4 rows "
        "other targets; 2 rows that it trained on are now refused or have no target; 1 rows that "
        "it left out stay out of this run."
    ) in capsys.readouterr().out
