"""--config: YAML as people write and save it, and the limits past which it is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.config_file import MAX_BYTES, read_config_file
from megatron_lite.arguments.table import FLAGS
from megatron_lite.errors import ConfigError
from tests.arguments.support import PRETRAIN, parsed, refusal

YAML = """\
# A small run
model:
  num_layers: 4
  hidden-size: 96
  --num-attention-heads: 12
  swiglu: false
  lengths: {seq_length: &length 24, max_position_embeddings: *length}
training:
  micro_batch_size: "2"
  lr: 1e-3
  min_lr:
  train_iters: 10
logging:
data:
  tokenizer_type: NullTokenizer
  vocab_size: 100
  data_path: [text]
  split: [98, 2]
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return "--config", tmp_path / "run.yaml"

    return save


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YAML, "utf-8"),
        (YAML.replace("\n", "\r\n"), "utf-8-sig"),
        (YAML.replace("\n", "  \n\n").rstrip(), "utf-16"),
        (YAML.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"), "utf-8"),
        (f"---\n{YAML}...\n", "utf-8"),
    ],
    ids=["plain", "windows", "utf-16", "pasted", "markers"],
)
def test_a_file_gives_what_the_same_flags_give(saved, text, encoding):
    assert parsed(*saved(text, encoding)).config == parsed(PRETRAIN).config


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("bf16: Yes", "--bf16"),
        ("no_save_optim: true", "--no-save-optim"),
        ("use_checkpoint_opt_param_scheduler: on", "--use-checkpoint-opt-param-scheduler"),
        ("DDP_impl: local", ""),
        ("step_batch_size_schedule: 0:16 2400:32", "--step-batch-size-schedule 0:16 2400:32"),
        ("rampup_batch_size: 2 2 10", "--rampup-batch-size 2 2 10"),
        ("hooks: [a:B, c:D]", "--hooks a:B c:D"),
        ("wandb_project: no", "--wandb-project no"),
        ("seed: 010", "--seed 10"),
        ("metrics_file: my runs/$(id).jsonl", "--metrics-file 'my runs/$(id).jsonl'"),
    ],
)
def test_values_are_read_as_written(saved, line, flags):
    assert parsed(PRETRAIN, *saved(line)).config == parsed(PRETRAIN, flags).config


def test_the_command_line_wins_wherever_it_stands(saved):
    file = saved(f"{YAML}bf16: true\neval_steps: 3\n")
    flags = "--lr 0.5 --fp16 --train-samples 40 --eval-iters 0"
    config = parsed(flags, *file).config
    assert config == parsed(*file, flags).config
    assert (config.schedule.lr, config.kernels.dtype) == (0.5, "float16")
    assert (config.training.train_iters, config.evaluation.enabled) == (20, False)


LAUGHS = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
CHAIN = "a0: &a0 {lr: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{b: *a{n}}}\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "a:\n  hiden_size: 8",
            "run.yaml:2: unknown flag --hiden-size; did you mean --hidden-size?",
        ),
        ("fim_rate: 8", "run.yaml:1: --fim-rate is not supported"),
        ("\nlr: .nan", "run.yaml:2: --lr: expected a number"),
        ("bf16: maybe", "expected true or false"),
        ("bf16:", "expected true or false"),
        ("lr: [1, 2]", "expected 1 value, not 2"),
        ("data_path: [[a]]", "a flat list"),
        ("a: {lr: 1}\nb: {lr: 2}", "run.yaml:2: lr has another value on line 1"),
        ("a:\n\tlr: 1", "indent with spaces"),
        ("- lr", "expected lines of the form"),
        ("lr: 1\n---\nlr: 2", "a single document"),
        ("config: other.yaml", "cannot name another"),
        ("lr: !!python/object/apply:os.getpid []", "expected 1 value"),
        ("a: &a {b: *a}", "aliases expand"),
        pytest.param(LAUGHS, "aliases expand", id="laughs"),
        pytest.param(CHAIN, "nested more than 16 deep", id="chain"),
        pytest.param("a: " + "[" * 100_000, "nested more than 16 deep", id="deep"),
        pytest.param("#" * (MAX_BYTES + 1), "over the limit of 256 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(saved, text, expected):
    assert expected in refusal(PRETRAIN, *saved(text))


def test_a_file_that_cannot_be_read_is_named(saved, tmp_path):
    assert "No such file" in refusal("--config", tmp_path / "absent.yaml")
    assert "run.yaml:2: this is not UTF-8" in refusal(*saved("lr: 1\nsave: é", "cp1252"))


PIECES = [*":-[]{},?#|>'\"\\!%@~\t\x07", ": ", "\n", "\n  ", "&a ", "*a", "<<", "lr", "bf16", "1"]


@given(st.lists(st.sampled_from([*PIECES, "split", "hooks", "\\UFFFFFFFF"]), max_size=12))
def test_any_text_gives_settings_or_a_named_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text("".join(pieces))
    try:
        given = read_config_file(str(path), FLAGS, lambda name, group: name)
    except ConfigError as error:
        assert str(path) in str(error)
    else:
        assert given.keys() <= {flag.name for flag in FLAGS}
