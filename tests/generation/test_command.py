"""`megatron-lite generate` in one process: what it prints, where it stops, and what it refuses."""

import gc
import io
import json
import re
import sys

import numpy as np
import pytest
import torch

from megatron_lite.errors import TrainingError, UserError
from megatron_lite.generation.engine import Generation
from megatron_lite.generation.terminal import TextStream
from tests.checkpoint.models import NULL, save_random_model
from tests.data.sft.chats import CHATML, assistant, user, write_rows
from tests.generation.support import REPLY, SHOWN_REPLY, generate, write_scripted_model
from tests.support import GOLDEN, golden


class Screen(io.StringIO):
    """Keeps what each flush showed, and calls `on_flush` then."""

    def __init__(self, on_flush=lambda: None):
        super().__init__()
        self.shown, self.on_flush = [], on_flush

    def flush(self):
        if piece := self.getvalue()[len("".join(self.shown)) :]:
            self.shown.append(piece)
            self.on_flush()


def test_text_is_streamed_in_whole_characters_that_cannot_drive_the_terminal(
    scripted, oracle, monkeypatch
):
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    (record,) = generate("--load", scripted, "--prompt 'a\n'")
    assert screen.shown == ["a\n", "Q", "€", "\\x1b", "[", "2", "J", "\n"]
    tokens = oracle.tokenizer.encode(f"{REPLY}<|im_end|>", add_special_tokens=False)
    expected = {"event": "generation", "iteration": 0, "prompt": "a\n", "text": REPLY}
    assert record == expected | {"tokens": tokens}


def test_a_batch_prints_in_order_though_a_later_row_stops_first(scripted, capsys):
    generate("--load", scripted, "--prompt '~' '[' --max-new-tokens 5")
    out, err = capsys.readouterr()
    assert out == "--- 1 of 2 ---\n~~~~~~\n--- 2 of 2 ---\n[2J\n"
    assert err.count("[cut off at --max-new-tokens]") == 1


def test_a_row_that_waited_is_shown_when_the_one_before_it_ends():
    stream = TextStream(screen := Screen(), ["a", "b"], lambda result: None)
    stream(0, "1", None)
    stream(1, "2", None)
    assert screen.getvalue() == "--- 1 of 2 ---\na1"
    stream(0, "", Generation("a", "1", (), "stop"))
    assert screen.getvalue() == "--- 1 of 2 ---\na1\n--- 2 of 2 ---\nb2"


def test_a_chat_sends_back_what_the_model_said(scripted, capsys, monkeypatch):
    lines = b"a\r\n\xff\nb\n/exit\nc\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    first, second = generate("--load", scripted, "--chat")
    out, err = capsys.readouterr()
    assert out == f"{SHOWN_REPLY}\n" * 2 and "not valid UTF-8" in err
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert first["prompt"] == turn.format("a")
    assert second["prompt"] == f"{first['prompt']}{REPLY}<|im_end|>\n{turn.format('b')}"


def test_a_text_stops_at_the_ids_of_generation_config(scripted, oracle, tmp_path):
    folder = write_scripted_model(scripted, tmp_path, ["ABCD"])
    stops = oracle.tokenizer.convert_tokens_to_ids(["Z", "C"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    assert generate("--load", folder, "--prompt A")[0]["text"] == "B"


def test_a_checkpoint_brings_the_template_and_the_stop_that_it_was_trained_with(jobs, tmp_path):
    jobs.model = write_scripted_model(jobs.model, tmp_path / "base", ["\nAB<|end|>CD<|im_end|>"])
    (template := tmp_path / "end.jinja").write_text(CHATML.replace("<|im_end|>", "<|end|>"))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("a"), assistant("AB")]}] * 4)
    data = "--data-path", rows, "--split 1,0,0 --chat-template", template
    jobs.run(*data, "--train-iters 1 --save", tmp_path / "run")
    base, tuned = (
        generate("--load", source, "--prompts-file", rows)[0]
        for source in (jobs.model, tmp_path / "run")
    )
    assert base["text"] == "AB<|end|>CD"
    assert (tuned["text"], tuned["iteration"]) == ("AB", 1) and "a<|end|>" in tuned["prompt"]


def test_a_megatron_checkpoint_is_described_by_flags(reference_dir):
    (case,) = (case for case in golden("models")["cases"] if case["name"] == "llama")
    flags = " ".join(case["flags"]).replace("--seq-length 12", "")
    megatrons = np.load(GOLDEN / "model" / "llama.npz")
    ids, logits = megatrons["io.tokens"][0], megatrons["io.logits"][0]
    records = generate(
        *("--load", reference_dir / "golden" / "model" / "llama_torch_dist_0.16", flags),
        "--tokenizer-type NullTokenizer --vocab-size 128 --max-new-tokens 1 --prompt",
        *(repr(" ".join(map(str, ids[:length]))) for length in range(1, 9)),
    )
    assert [record["tokens"][0] for record in records] == logits[:8].argmax(axis=1).tolist()


def live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    storages = [x.untyped_storage() for x in tensors if x.device.type != "meta"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size"), [("", 4), ("--bf16", 2)])
def test_only_the_weights_are_held(tmp_path, monkeypatch, precision, size):
    save_random_model("qwen3", tmp_path, intermediate_size=4096)
    weights = (tmp_path / "model.safetensors").stat().st_size // 4
    before, during = live_bytes(), []
    monkeypatch.setattr(sys, "stdout", Screen(lambda: during or during.append(live_bytes())))
    generate("--load", tmp_path, NULL, "--prompt 1 --max-new-tokens 2", precision)
    assert (during[0] - before) / weights == pytest.approx(size, rel=0.05)


def test_logits_that_are_not_finite_are_an_error_and_no_text(scripted, tmp_path, capsys):
    from safetensors.torch import load_file, save_file

    path = write_scripted_model(scripted, tmp_path, []) / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.full((32,), 3e38)}, path)
    with pytest.raises(TrainingError, match="logits are not finite"):
        generate("--load", tmp_path, "--prompt a")
    assert capsys.readouterr().out == "a\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --prompt, --prompts-file or --chat"),
        ("--prompt a --chat", "--prompt and --chat cannot go together"),
        ("--prompt a --top-p 1.5", "--top-p"),
        ("--prompt a --max-new-token 3", "did you mean --max-new-tokens"),
        ("--prompt a --pipeline-schedule zero-bubble", "unknown flag --pipeline-schedule"),
        ("--prompt a --load no/such/folder", "--load no/such/folder"),
        ("--prompt a " + "~" * 4095, "--prompt number 2: .* 4,096 tokens, .* 4,096 positions"),
        ("--chat --tokenizer-type NullTokenizer --vocab-size 300", "needs a chat template"),
    ],
    ids=range(8),
)
def test_a_mistake_names_its_flag(scripted, flags, message):
    with pytest.raises(UserError, match=message):
        generate("--load", scripted, flags)


def test_start_up_names_the_model_and_says_nothing_of_training(tmp_path, capsys):
    save_random_model("deepseek_v3", tmp_path)
    generate("--load", tmp_path, NULL, "--prompt 1 --max-new-tokens 1")
    lines = capsys.readouterr().err
    assert f"generating with {tmp_path}; a text stops at '100'" in lines
    assert not re.search("MFU|expert bias|iteration|only the weights", lines)


def test_a_flag_with_no_effect_is_named(scripted, capsys):
    generate("--load", scripted, "--prompt J --temperature 0 --top-k 5")
    assert "--top-k has no effect without a --temperature above 0" in capsys.readouterr().err
