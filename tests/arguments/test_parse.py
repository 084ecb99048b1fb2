"""Megatron's flags mean what they mean there, and a mistake is named with its fix."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.compat import IGNORED_FLAGS
from megatron_lite.arguments.parse import parse
from megatron_lite.arguments.table import FLAGS, GROUPS
from megatron_lite.arguments.values import Choice, Float, Integer
from megatron_lite.config import (
    Blend,
    Config,
    ModelConfig,
    PretrainConfig,
    SftConfig,
    TokenizerConfig,
    TrainingConfig,
)
from megatron_lite.errors import UserError
from tests.arguments.support import (
    PRETRAIN,
    SFT,
    TOKENIZER,
    parsed,
    refusal,
    run_listing_imports,
)
from tests.support import golden, words

NO_LENGTH = PRETRAIN.replace("--train-iters 10", "")


@pytest.mark.parametrize("case", golden("flagsets")["flagsets"], ids=lambda case: case["name"])
def test_megatrons_launch_scripts_derive_what_they_do_there(case):
    invocation = parse(case["flags"], world_size=case["world_size"])
    for name, expected in case.get("derived", {"global_batch_size": 1536}).items():
        assert str(invocation.settings[name]) == str(expected)


def test_the_tables_defaults_are_the_configs():
    config = parsed(PRETRAIN).config
    plain = Config(ModelConfig(4, 96, 12, 12, 8, 384, 24), TrainingConfig(24, 2, 2, train_iters=10))
    assert config == replace(
        plain,
        schedule=replace(plain.schedule, lr=1e-3),
        tokenizer=TokenizerConfig("NullTokenizer", vocab_size=100),
        data=replace(plain.data, data_path=Blend(("text",)), split=(98, 2, 0)),
        evaluation=replace(plain.evaluation, global_batch_size=2, micro_batch_size=2),
    )


def other_value(flag):
    if flag.value_type is None:
        return []
    if isinstance(flag.value_type, Choice):
        others = [choice for choice in flag.value_type.choices if choice != flag.default]
        return others[-1:] or [flag.default]
    word = (
        "0.5"
        if isinstance(flag.value_type, Float)
        else "2"
        if isinstance(flag.value_type, Integer)
        else "3"
    )
    return [word] * (3 if flag.nargs == 3 else 1)


@pytest.mark.parametrize("sft", [False, True])
def test_no_flag_is_silently_ignored(sft):
    base = SFT if sft else PRETRAIN
    before = parsed(base, recipe=SftConfig if sft else PretrainConfig)
    silent = []
    for flag in FLAGS + IGNORED_FLAGS:
        value = " ".join(other_value(flag))
        try:
            after = parsed(
                base, f"{flag.name} {value}", recipe=SftConfig if sft else PretrainConfig
            )
        except UserError:
            continue
        unprinted = {"settings": {}, "changed": (), "notes": ()}
        if replace(after, **unprinted) == replace(before, **unprinted):
            silent += [] if flag.name in " ".join(after.notes) else [flag.name]
    # These ask for what the run has already.
    assert {*silent} - {"--add-qkv-bias", "--micro-batch-size", "--global-batch-size"} <= {
        *(["--sft"] if sft else ["--tokenizer-type"]),
        *("--eval-global-batch-size", "--eval-micro-batch-size"),
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "--use-rotary-position-embeddings --no-position-embedding",
            "--position-embedding-type rope",
        ),
        ("--override-opt_param-scheduler", "--override-opt-param-scheduler"),
        ("--recompute-activations", "--recompute-granularity selective"),
        ("--lr 5 --lr=2e-3 --train-iters 1e3", "--lr 0.002 --train-iters 1000"),
        ("--split \"'98, 2'\"", "--split 98,2,0"),
        ("--lr-warmup-samples 0", ""),
        ("--num-query-groups 2", ""),
        ("--sequence-parallel", ""),
        ("--step-batch-size-schedule 0:2 2.4k:4", "--step-batch-size-schedule '0:2,2400:4'"),
    ],
)
def test_spellings_that_mean_the_same(old, new):
    assert parsed(PRETRAIN, old).config == parsed(PRETRAIN, new).config


def test_encoder_flags_stand_in_for_the_usual_ones():
    old = PRETRAIN.replace("--num-l", "--encoder-num-l").replace("--seq-l", "--encoder-seq-l")
    assert parsed(old).config == parsed(PRETRAIN).config


def test_the_hang_timeout_follows_the_distributed_one_and_no_port_is_opened_unasked():
    config = parsed(PRETRAIN, "--distributed-timeout-minutes 5 --log-straggler").config
    assert config.cluster.hang_timeout_seconds == 240
    assert config.logging.straggler_ctrlr_port is None


def test_the_changed_flags_are_those_written_that_differ_from_their_defaults():
    flags = "--seed 1234 --clip-grad 2 --swiglu --use-flash-attn --iterations-to-skip 3 5"
    changed = parsed(PRETRAIN, flags).changed
    assert changed[-3:] == ("--clip-grad 2", "--swiglu", "--iterations-to-skip 3 5")
    assert not any(flag.startswith("--seed") for flag in changed)


@pytest.mark.parametrize(
    ("flags", "ranks", "expected"),
    [
        ("--hiden-size 8", 1, "unknown flag --hiden-size; did you mean --hidden-size?"),
        ("--micro_batch_size=8", 1, "did you mean --micro-batch-size?"),
        ("--tensor-model 2", 1, "did you mean --tensor-model-parallel-size?"),
        ("--fp8-fromat hybrid", 1, "The nearest is --fp8-format."),
        ("--bf16 true", 1, "a switch has no value"),
        ("--save ''", 1, "--save: expected a value"),
        ("--normalization rmsnorm", 1, "did you mean RMSNorm?"),
        ("--position-embedding-type mrope", 1, "'mrope' is not supported"),
        ("--ckpt-format onnx", 1, "'onnx' is not supported"),
        ("--expert-model-parallel-size 2", 1, "add --num-experts"),
        ("--lr -1e-4", 1, "--lr: expected a number of 0 or more, not '-1e-4'"),
        ("--hidden-dropout 1", 1, "below 1"),
        ("--seed 0", 1, "--seed: expected a whole number of 1 or more"),
        ("--num-layers 2.5", 1, "expected a whole number"),
        ("--bf16 --fp16", 1, "--bf16 and --fp16 cannot go together"),
        ("--encoder-num-layers 4", 1, "--num-layers and --encoder-num-layers cannot go together"),
        ("--no-position-embedding", 1, "goes only with rotary positions"),
        ("--num-attention-heads 7", 1, "choose 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48 or 96 heads"),
        ("--group-query-attention --num-query-groups 5", 1, "choose 1, 2, 3, 4, 6 or 12"),
        ("--position-embedding-type rope --rotary-percent 0.4", 1, "so that it is 2 or 4"),
        ("--seq-length 25", 1, "give 24 or less, or --max-position-embeddings 25"),
        ("--tensor-model-parallel-size 2", 3, "launch 2 or 4 ranks"),
        (
            "--tensor-model-parallel-size 5",
            5,
            "--num-attention-heads 12; choose 1, 2, 3, 4, 6 or 12",
        ),
        ("--tensor-model-parallel-size 3 --ffn-hidden-size 100", 3, "100; choose 1, 2 or 4"),
        (
            "--tensor-model-parallel-size 3 --group-query-attention --num-query-groups 2",
            3,
            "--num-query-groups 2; choose 1, 2, 4, 6 or 12",
        ),
        ("--tensor-model-parallel-size 3 --padded-vocab-size 128", 3, "make that 129"),
        ("--tensor-model-parallel-size 4 --context-parallel-size 2", 8, "choose 1 or 3"),
        (
            "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 3 "
            "--seq-length 20",
            6,
            "use 18 or 24",
        ),
        ("--fp8-format hybrid", 1, "multiple of 16 under --fp8-format; use 16 or 32"),
        ("--fp8-format hybrid --transformer-impl local", 1, "cannot go with"),
        ("--pipeline-model-parallel-size 5", 5, "4 or less"),
        (
            "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 3",
            2,
            "2 or less",
        ),
        ("--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 4", 2, "at most 3"),
        ("--balance-pipeline-stages --decoder-last-pipeline-num-layers 1", 1, "keep one"),
        ("--overlap-param-gather", 1, "needs --use-distributed-optimizer"),
        ("--global-batch-size 6", 2, "use 4 or 8, or a --micro-batch-size of 1 or 3"),
        ("--global-batch-size 16 --rampup-batch-size 4 6 100", 2, "size 10 that --rampup-batch"),
        ("--global-batch-size 16 --rampup-batch-size 4 8 100", 2, "end it at 12 or 20"),
        ("--step-batch-size-schedule 0:4 1K:6", 2, "size 6 in --step-batch-size-schedule"),
        ("--step-batch-size-schedule 1K:4", 1, "must start at 0"),
        ("--step-batch-size-schedule 0:4 10:8", 1, "must rise"),
        ("--step-batch-size-schedule 0:4 1G:8", 1, "the entry '1G:8'"),
        ("--lr-decay-samples 10", 1, "--train-iters counts iterations and --lr-decay-samples"),
        ("--lr-warmup-iters 2 --lr-warmup-fraction 0.1", 1, "keep one"),
        ("--lr-warmup-iters 10", 1, "--lr-warmup-iters 10 must be less than the 10 iters"),
        ("--min-lr 1", 1, "--min-lr 1 is above --lr 0.001"),
        ("--lr-decay-style WSD", 1, "add --lr-wsd-decay-iters"),
        ("--start-weight-decay 0.1", 1, "needs --weight-decay-incr-style"),
        ("--weight-decay-incr-style linear", 1, "needs --start-weight-decay and"),
        ("--save out", 1, "--save needs --save-interval"),
        ("--save out --save-interval 4 --save-retain-interval 6", 1, "use 8"),
        ("--save out --save-interval 4 --keep-best-checkpoint", 1, "add --eval-interval"),
        ("--skip-train --eval-iters 0", 1, "--skip-train needs evaluation"),
        ("--profile --profile-ranks 0 2", 2, "the last is 1"),
        ("--world-size 4", 1, "goes only with --dry-run or --show-batch"),
        ("--gpu-memory-gb 80", 1, "goes only with --dry-run"),
        ("--train-on all --skip-bad-rows", 1, "--train-on and --skip-bad-rows apply only to SFT"),
        ("--mock-data", 1, "--mock-data and --data-path cannot go together"),
        ("--valid-data-path v", 1, "give --train-data-path beside --valid-data-path"),
        ("--split 90,-5,5", 1, "must be the shares"),
        ("--split 1,1,1,1", 1, "must be the shares"),
        ("--split 0,1", 1, "leaves nothing to train on"),
        ("--data-path 0.3 a b", 1, "put a weight before every path"),
        ("--data-path -1 a 2 b", 1, "gives a the weight -1"),
        ("--data-path nan a 2 b", 1, "gives a the weight nan"),
        ("--data-path 0 a 0 b", 1, "all its data the weight 0"),
    ],
)
def test_a_mistake_is_named_with_its_fix(flags, ranks, expected):
    assert expected in refusal(PRETRAIN, flags, ranks=ranks)


def test_all_that_is_missing_is_named_at_once():
    assert refusal("--num-layers 2 --hidden-size 8 --seq-length 8") == (
        "these flags are required: --num-attention-heads, --max-position-embeddings, "
        "--micro-batch-size, --data-path, --train-iters, --lr, --vocab-file and --merge-file "
        "(for --tokenizer-type GPT2BPETokenizer)."
    )


def test_a_run_of_less_than_one_batch_is_refused():
    assert "give 2 or more" in refusal(NO_LENGTH, "--train-samples 1")


def test_the_tokenizer_type_is_inferred_from_its_file():
    flags = PRETRAIN.replace(TOKENIZER, "--tokenizer-model sp.model")
    expected = TokenizerConfig("GPTSentencePieceTokenizer", tokenizer_model="sp.model")
    assert parsed(flags).config.tokenizer == expected


@pytest.mark.parametrize(
    ("script", "shown", "hidden"),
    [
        ("pretrain_gpt.py", "--mock-data", "--train-on"),
        ("finetune_sft.py", "--train-on", "--mock"),
        ("finetune_dpo.py", "--dpo-beta", "--mock"),
    ],
)
def test_help_is_grouped_and_imports_nothing_heavy(script, shown, hidden):
    process, packages = run_listing_imports(script, "--help")
    assert process.returncode == 0
    missing = [title for title in GROUPS if f"\n{title}:\n" not in process.stdout]
    assert missing == ([] if script == "finetune_dpo.py" else ["DPO"])
    assert shown in process.stdout
    assert hidden not in process.stdout
    assert packages.isdisjoint({"torch", "numpy", "transformers", "yaml"})


NUMBERS = ["0", "1", "2", "3", "12", "0.5", "1e-300", "1e300", str(2**31 - 1), str(2**53)]
WORDS = st.sampled_from([*NUMBERS, "0:2", "a=b", "=", "1,2", "rope", "full", "\0"])
# These two would look for a model on the disk and on the network.
OFFLINE = [f for f in FLAGS if f.name not in ("--pretrained-checkpoint", "--use-checkpoint-args")]


@st.composite
def mentions(draw):
    flag = draw(st.sampled_from(OFFLINE))
    if flag.value_type is None or (isinstance(flag.value_type, Choice) and draw(st.booleans())):
        return [flag.name, *other_value(flag)]
    count = 3 if flag.nargs == 3 else draw(st.integers(1, 3)) if flag.nargs else 1
    return [flag.name, *(draw(WORDS) for _ in range(count))]


@settings(max_examples=300)
@given(st.lists(mentions(), max_size=4), st.sampled_from([1, 4, 6]), st.booleans())
def test_any_flags_give_a_config_or_a_named_error(extra, ranks, sft):
    flags = [*words(SFT if sft else PRETRAIN), *(word for mention in extra for word in mention)]
    try:
        config = parse(flags, recipe=SftConfig if sft else PretrainConfig, world_size=ranks).config
    except UserError as error:
        assert "--" in str(error)
    else:
        assert config.layout.world_size == ranks or "--world-size" in flags
