import json

import pytest

from tests.data.sft.chats import write_rows
from tests.recipes.sft_jobs import Jobs, answer, exported

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_smollm2_learns_a_style_of_answer_and_its_export_stops(tmp_path, reference_dir):
    lines = (reference_dir / "data" / "sft_messages.jsonl").read_text().splitlines()
    first_exchanges = [json.loads(line)["messages"][:3] for line in lines]
    first_exchanges.sort(key=lambda messages: sum(len(m["content"]) for m in messages))
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": m} for m in first_exchanges[:30]])

    job = Jobs(SMOLLM2, tmp_path).run(
        "--seq-length 256 --train-iters 6 --lr 1e-4 --eval-at-start --no-save-optim",
        *("--data-path", path, "--save", tmp_path / "out"),
    )
    before, after = (record["loss"] for record in job.events("eval"))
    problem, question, _ = first_exchanges[29]
    reply = answer(exported(tmp_path / "out"), [problem, question], most=60)
    print(f"held-out loss {before:.3f} to {after:.3f}; {question['content']} {reply!r}")
    assert after < 0.7 * before
    assert reply.endswith("<|im_end|>")
    assert any(character.isdigit() for character in reply)
