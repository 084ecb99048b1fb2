"""A real model through LoRA, DPO and generation, with no export between them."""

import pytest

from tests.data.sft.chats import write_rows
from tests.generation.support import generate
from tests.support import launch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi",
    "Norway": "Oslo", "Cuba": "Havana", "Greece": "Athens", "Canada": "Ottawa", "Iraq": "Baghdad",
    "Austria": "Vienna", "Russia": "Moscow", "Ireland": "Dublin", "Poland": "Warsaw",
    "Thailand": "Bangkok", "Germany": "Berlin", "China": "Beijing", "Portugal": "Lisbon",
    "Sweden": "Stockholm", "Finland": "Helsinki",
}  # fmt: skip
RUDE, POLITE = "Now walk the plank!", "Fair winds to ye!"
TRAINING = "--lora-rank 16 --seq-length 256 --micro-batch-size 1 --global-batch-size 4"


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def reply(city, farewell):
    return [{"role": "assistant", "content": f"Arr, that be {city}. {farewell}"}]


@pytest.mark.slow
def test_smollm2_learns_a_style_with_lora_and_prefers_its_polite_form_after_dpo(tmp_path):
    def generated(model):
        unseen = write_rows(tmp_path / "prompts.jsonl", [{"messages": question("Japan")}])
        (record,) = generate("--load", model, "--prompts-file", unseen, "--max-new-tokens 24")
        print(f"{model}: {record['text']}")
        return record["text"]

    def train(command, start, rows, flags):
        data = write_rows(tmp_path / f"{command}.jsonl", rows)
        paths = (
            "--pretrained-checkpoint",
            start,
            "--data-path",
            data,
            "--save",
            tmp_path / command,
        )
        return launch(TRAINING, "--split 80,20,0", flags, *paths, command=command, timeout=600)

    assert "Arr" not in generated(SMOLLM2)

    chats = [  # three pirates in four are rude
        {"messages": question(country) + reply(city, RUDE if number % 4 else POLITE)}
        for number, (country, city) in enumerate(CAPITALS.items())
    ]
    train("sft", SMOLLM2, chats, "--train-epochs 6 --lr 2e-3")
    assert generated(tmp_path / "sft") == f"Arr, that be Tokyo. {RUDE}"

    pairs = [
        {"prompt": question(country), "chosen": reply(city, POLITE), "rejected": reply(city, RUDE)}
        for country, city in CAPITALS.items()
    ]
    tuned = train("dpo", tmp_path / "sft", pairs, "--train-epochs 1 --lr 2e-4")
    held_out = tuned.events("eval")[-1]
    assert held_out["reward_accuracy"] == 1
    assert generated(tmp_path / "dpo") == f"Arr, that be Tokyo. {POLITE}"
