"""Every flag of Megatron-LM's launch scripts is implemented, ignored as a hint, or refused."""

import logging
import re
from fnmatch import fnmatchcase

import pytest

from megatron_lite import TrainingHooks, cli, pretrain
from megatron_lite.arguments.compat import IGNORED_FLAGS
from megatron_lite.arguments.parse import parse
from megatron_lite.arguments.table import FLAGS
from megatron_lite.errors import UserError
from megatron_lite.planner.memory import format_bytes, memory_per_stage
from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.support import TINY_JOB, golden, words

SCRIPTS, OTHER_FLAGS = (golden("flagsets_moe")[key] for key in ("flagsets", "other_flags"))
MAY_BE_REFUSED = {
    "linear and sparse attention": "--experimental-attention-variant --linear-* --dsa-*",
    "distillation": "--export-kd-*",
    "fill-in-the-middle": "--fim-*",
    "muP": "--use-mup --mup-*",
    "error injection": "--error-injection-*",
}
TP = "--tensor-model-parallel-size"
ACCEPTED = {name for flag in FLAGS + IGNORED_FLAGS for name in flag.spellings}


def may_be_refused(name):
    return any(fnmatchcase(name, each) for each in " ".join(MAY_BE_REFUSED.values()).split())


def named_in(message):
    return {re.match(r"--[\w-]+", line)[0] for line in message.splitlines()}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script["name"])
def test_a_script_runs_once_it_drops_all_that_its_one_error_names(script):
    given = [words(each) for each in re.split(" (?=--)", " ".join(script["flags"]))]
    refused = {name for name, *_ in given if name not in ACCEPTED}
    assert all(map(may_be_refused, refused))
    if refused:
        with pytest.raises(UserError) as caught:
            parse(script["flags"], world_size=script["world_size"])
        assert named_in(str(caught.value)) == refused
    rest = [word for flag in given if flag[0] not in refused for word in flag]
    parse(rest, world_size=script["world_size"])


@pytest.mark.parametrize(("name", "value"), OTHER_FLAGS.items())
def test_the_flags_of_the_other_scripts(name, value):
    if name not in ACCEPTED:
        assert may_be_refused(name)
        assert refusal(PRETRAIN, name, value).startswith(f"{name} is not supported: ")
        return
    base = f"{PRETRAIN} --num-experts 4 --disable-bias-linear"
    before, after = parsed(base), parsed(base, name, value)
    new_notes = " ".join(set(after.notes) - set(before.notes))
    assert after.config != before.config or name in new_notes


def test_bad_values_and_refused_and_unknown_flags_are_reported_at_once(tmp_path):
    message = refusal(PRETRAIN, "--optimizer lion --use-mup --seed x --nmu-layers 2")
    (tmp_path / "a.yaml").write_text("optimizer: lion\nuse_mup: true\nseed: x\nnmu_layers: 2\n")
    for text in (message, refusal(PRETRAIN, "--config", tmp_path / "a.yaml")):
        assert len(text.splitlines()) == 4
        assert all(name in text for name in ("--optimizer:", "--use-mup ", "--seed:", "--nmu-"))


def test_the_old_name_of_full_recomputation():
    old = "--activations-checkpoint-method block --activations-checkpoint-num-layers 2"
    new = "--recompute-granularity full --recompute-method block --recompute-num-layers 2"
    assert parsed(PRETRAIN, old).config == parsed(PRETRAIN, new).config


def test_modules_that_would_not_be_recomputed_draw_a_note():
    flag = "--recompute-modules mlp moe_act mla_up_proj"
    assert parsed(PRETRAIN, flag).notes == (
        "--recompute-modules has no effect without --recompute-granularity selective",
        "--recompute-modules: this model has no moe_act or mla_up_proj",
    )


def test_end_layers_in_bf16_need_a_recipe_without_history():
    flags = f"{PRETRAIN} --bf16 --fp8-format hybrid --first-last-layers-bf16"
    assert "cannot go with --fp8-recipe delayed" in refusal(flags)


def test_tiktoken_flags_leave_other_tokenizers_as_they_are():
    invocation = parsed(PRETRAIN, "--tiktoken-pattern v1")
    assert invocation.config == parsed(PRETRAIN).config
    assert invocation.notes == ("NullTokenizer does not read --tiktoken-pattern",)


@pytest.mark.parametrize("flag", ["--tiktoken-special-tokens", "--tokenizer-special-tokens"])
def test_both_names_of_tiktokens_special_tokens(flag):
    tiktoken = "--tokenizer-type TikTokenizer --tokenizer-model a.json"
    tokenizer = parsed(PRETRAIN, tiktoken, flag, "<s> </s>").config.tokenizer
    assert (tokenizer.tiktoken_special_tokens, tokenizer.vocab_size) == (("<s>", "</s>"), 100)


def test_special_tokens_that_another_tokenizer_would_drop_are_refused():
    assert "--add-special-tokens" in refusal(PRETRAIN, "--tokenizer-special-tokens <a>")


@pytest.mark.parametrize(
    "flag", ["--fine-grained-activation-offloading", "--cpu-offloading-num-layers 2"]
)
def test_offloading_draws_a_warning_with_the_bytes_at_stake(flag, capsys):
    (stage,) = memory_per_stage(parsed(PRETRAIN).config.with_vocabulary(100))
    assert cli.main(words("pretrain", PRETRAIN, flag, "--dry-run")) == 0
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "WARNING" in line)
    assert flag in warning and format_bytes(stage.activations) in warning


@pytest.mark.parametrize(
    ("flag", "needs", "least"),
    [
        # Half of the input of each of four layers, and the 17 such tensors of one that MTP adds.
        ("--distribute-saved-activations", f"{TP} 2 --recompute-granularity full", 2),
        ("--mtp-loss-early-backward", "--mtp-num-layers 1", 17),
    ],
)
def test_a_hint_that_would_save_memory_draws_a_warning_with_the_bytes(flag, needs, least, capsys):
    def warnings(*flags):
        assert cli.main(words("pretrain", PRETRAIN, one_mib, flag, *flags, "--dry-run")) == 0
        return [line for line in capsys.readouterr().out.splitlines() if f"WARNING: {flag}" in line]

    one_mib = (
        "--hidden-size 384 --seq-length 24 --micro-batch-size 29 --position-embedding-type rope"
    )
    (warning,) = warnings(needs)
    assert least <= float(re.search(r"up to (\S+) MiB more", warning)[1]) < 2 * least
    assert warnings() == []


def test_a_switch_may_begin_with_disable_in_place_of_no(tmp_path):
    names = ("data-sharding", "rope-fusion", "tp-comm-split-ag")
    (tmp_path / "a.yaml").write_text("".join(f"disable-{name}: true\n" for name in names))
    usual = parsed(PRETRAIN, *(f"--no-{name}" for name in names))
    assert parsed(PRETRAIN, *(f"--disable-{name}" for name in names)) == usual
    in_file = parsed(PRETRAIN, "--config", tmp_path / "a.yaml")
    assert (in_file.config, in_file.notes) == (usual.config, usual.notes)
    assert "--disable-fp8-wgrad is not supported" in refusal(PRETRAIN, "--disable-fp8-wgrad")
    assert "unknown flag" in refusal(PRETRAIN, "--disable-rope-freq 2")


def test_the_mistakes_of_the_command_line_and_of_its_file_are_reported_together(tmp_path):
    (tmp_path / "a.yaml").write_text("use_mup: true\nseed: x\n")
    message = refusal(PRETRAIN, "--fim-data --config", tmp_path / "a.yaml", "--optimizer lion")
    assert len(message.splitlines()) == 4
    assert all(name in message for name in ("--optimizer", "--fim-data", ":1: --use-mup", "--seed"))


@pytest.mark.parametrize(("level", "has_listing"), [(20, True), (40, False)])
def test_the_logging_level_holds_for_a_run_and_keeps_its_lines(
    level, has_listing, capsys, tmp_path
):
    levels, before = [], logging.getLogger().level

    class Hooks(TrainingHooks):
        def on_train_start(self, *args):
            levels.append(logging.getLogger("a.library").getEffectiveLevel())

    flags = f"--train-iters 1 --logging-level {level} --cpu-offloading-num-layers 1"
    pretrain(words(TINY_JOB, flags, "--data-cache-path", tmp_path), hooks=[Hooks()])
    output = capsys.readouterr().out
    assert (levels, logging.getLogger().level) == ([level], before)
    assert ("  hidden_size ...." in output) == has_listing
    assert "lm loss" in output and "WARNING: --cpu-offloading-num-layers 1" in output
