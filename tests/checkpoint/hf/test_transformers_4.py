"""Exports load in transformers 4.57 as in 5. `make test-slow` installs it in a side folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_lite import cli
from megatron_lite.checkpoint.hf.architectures import choose_target, config_json, export_notices
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.formats.huggingface import describe
from tests.checkpoint.hf import digits
from tests.checkpoint.hf.exports import EXAMPLES, TEXTS, megatron_tokenizers, save_random
from tests.checkpoint.models import FAMILIES, TOKENS, their_logits
from tests.checkpoint.support import copied, hf_config_of
from tests.data.sft.chats import build_model, user
from tests.support import GPT, LLAMA, ROOT, launch

pytestmark = pytest.mark.slow

# Run under each version. The result is, for each folder, what a user of it would see.
SCRIPT = """
import json, sys, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
texts, chat, folders = json.load(sys.stdin)
results = {}
for folder in folders:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    inputs = tokenizer(texts[0], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    results[folder] = {
        "ids": tokenizer(texts).input_ids,
        "special": [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id],
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False),
        "config": json.loads(model.config.to_json_string()),
        "stops": model.generation_config.eos_token_id,
        "logits": model(**inputs).logits.flatten().tolist(),
    }
print(json.dumps([transformers.__version__, results]))
"""
LOGITS_SCRIPT = """
import json, sys, torch
from transformers import AutoModelForCausalLM
tokens, folders = json.load(sys.stdin)
models = (AutoModelForCausalLM.from_pretrained(f, attn_implementation="eager") for f in folders)
print(json.dumps([model(torch.tensor(tokens)).logits.tolist() for model in models]))
"""


@pytest.fixture
def transformers_4():
    if not (folder := os.environ.get("MEGATRON_LITE_TRANSFORMERS_4")):
        pytest.skip("MEGATRON_LITE_TRANSFORMERS_4 is not set")
    return {"PYTHONPATH": str(Path(folder).resolve())}


def run_script(script, arguments, environment):
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(arguments),
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_both_versions_see_the_same_model(transformers_4, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits.write_chats()
    digits.write_model("digits")
    build_model("saved-by-5")
    for base, flags in (("digits", "--add-special-tokens <|tool|>"), ("saved-by-5", "")):
        saving = f"--train-iters 1 --save-interval 1 --save {base}-run"
        launch(digits.PLAN, "--pretrained-checkpoint", base, flags, saving, command="sft")
    runs = {base: f"{base}-run" for base in ("digits", "saved-by-5")}
    runs["released"] = ROOT / "tests" / "checkpoint" / "version_1_rebuilt_tokenizer"
    texts, expected = [digits.TEXT, "a<|tool|>", *TEXTS], {}
    bpe, pieces = megatron_tokenizers(tmp_path)
    for config, model in ((bpe, GPT), (pieces, LLAMA)):
        name = config.tokenizer_type
        runs[name] = f"{name}-run"
        save_random(model, runs[name], config)
        expected[f"{name}-out"] = load_tokenizer(config).encode_batch(texts)
    for name, model in EXAMPLES.items():
        runs[name] = f"{name}-run"
        save_random(model, runs[name], bpe)
    own = TokenizerConfig(
        "SFTTokenizer", tokenizer_model="digits", add_special_tokens=("<|tool|>",)
    )
    expected["digits-out"] = load_tokenizer(own).encode_batch(texts)
    for name, run in runs.items():
        assert cli.main(["convert", "--load", str(run), "--save", f"{name}-out"]) == 0

    folders = [f"{name}-out" for name in runs]
    arguments = [texts, [user("12 in")], folders]
    (four, old), (five, new) = (run_script(SCRIPT, arguments, env) for env in (transformers_4, {}))
    assert four.startswith("4.57.")
    assert not five.startswith("4.")
    for folder in folders:
        logits = [torch.tensor(results[folder].pop("logits")) for results in (old, new)]
        torch.testing.assert_close(*logits, msg=lambda text, name=folder: f"{name}: {text}")
        # Each version saves a config in its own spelling, and either loads here again.
        configs = [hf_config_of(Path(folder)), old[folder].pop("config"), new[folder].pop("config")]
        ours, *theirs = (describe(config, folder) for config in configs)
        for each in theirs:
            assert (each.model, each.unknown_keys) == (ours.model, {}), folder
        if folder == "qwen2-out":  # as its export warns, version 5 uses Qwen's own tokenizer
            new[folder] |= {key: old[folder][key] for key in ("ids", "special")}
        assert old[folder] == new[folder], folder
    assert {folder: old[folder]["ids"] for folder in expected} == expected
    assert all(hf_config_of(Path(f"{name}-out"))["model_type"] == name for name in EXAMPLES)


def test_an_imported_model_is_the_same_in_version_4_or_its_export_warns(
    transformers_4, models, tmp_path
):
    folders, warned, tokens = [], [], TOKENS[:1, :24]
    for family in FAMILIES:
        source = describe(hf_config_of(models / family), family)
        target = choose_target(source.model, source.config["model_type"])
        folders.append(str(folder := copied(models / family, tmp_path)))
        (folder / "config.json").write_text(json.dumps(config_json(target, source.config)))
        warned.append(any(export_notices(source.model, target)))
    results = run_script(LOGITS_SCRIPT, [tokens.tolist(), folders], transformers_4)
    for family, logits, warns in zip(FAMILIES, map(torch.tensor, results), warned, strict=True):
        expected = their_logits(models / family, tokens)
        assert torch.allclose(logits, expected, rtol=1e-5, atol=1e-5) != warns, family
