"""--freeze in whole jobs. `test_layouts` compares each layout's gradients with one process."""

import re
from fnmatch import fnmatchcase

import pytest
import torch

from tests.checkpoint.support import DROPOUT, copied, iteration, refusal, tensors_in, train
from tests.data.sft.chats import conversations, write_rows
from tests.support import TINY_JOB, launch

PATTERNS = ["embedding.*", "layers.0.*", "*.k.weight", "*.down.bias"]
FREEZE = f"--freeze {' '.join(PATTERNS)}"
PARALLEL = """--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer
    --overlap-grad-reduce --overlap-param-gather --async-save --bf16"""


def is_frozen(name):
    return any(fnmatchcase(name, pattern) for pattern in PATTERNS)


@pytest.fixture(scope="module")
def frozen_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen") / "run"
    return folder, train(folder, FREEZE, DROPOUT, "--weight-decay 0.5")


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), (PARALLEL, 4)], ids=["alone", "parallel"])
def test_frozen_tensors_keep_their_bits_and_have_no_moments(tmp_path, flags, ranks):
    train(tmp_path, FREEZE, flags, "--weight-decay 0.5 --train-iters 4", ranks=ranks)
    before, after = (tensors_in(iteration(tmp_path, n)) for n in (2, 4))
    weights = [name for name in after if not name.startswith("exp_avg")]
    frozen = list(filter(is_frozen, weights))
    assert 0 < len(frozen) < len(weights)
    assert [name for name in weights if torch.equal(before[name], after[name])] == frozen
    assert [name for name in weights if f"exp_avg.{name}" not in after] == frozen


def test_the_trained_tensors_get_the_gradients_of_a_full_run(tmp_path):
    flags = "--train-iters 1 --clip-grad 0 --adam-beta1 0"  # the first moment is the gradient
    full, frozen = (train(tmp_path / n, flags, more) for n, more in (("a", ""), ("b", FREEZE)))
    expected, actual = (tensors_in(iteration(tmp_path / n, 1)) for n in "ab")
    for name in (name for name in actual if name.startswith("exp_avg.")):
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-8)
    assert frozen.events("train")[0]["flops"] < 0.7 * full.events("train")[0]["flops"]
    assert re.search(r"model: [\d,]+ parameters, .*; [\d,]+ frozen, in 20 tensors", frozen.output)


def test_it_resumes_exactly_and_in_another_layout(frozen_run, tmp_path):
    folder, unbroken = frozen_run
    flags = (TINY_JOB, FREEZE, "--weight-decay 0.5 --ckpt-step 2 --load", folder)
    assert launch(*flags, DROPOUT).losses == unbroken.losses[2:]
    alone = launch(*flags).losses
    resharded = launch(
        *flags, "--pipeline-model-parallel-size 2 --use-distributed-optimizer", ranks=4
    )
    assert resharded.losses == pytest.approx(alone, rel=1e-5)


def test_a_resume_with_other_patterns_is_never_silent(frozen_run, tmp_path):
    folder = copied(frozen_run[0], tmp_path)
    flags = (TINY_JOB, DROPOUT, "--weight-decay 0.5 --ckpt-step 4 --load", folder)
    message = refusal(launch(*flags, check=False))
    assert "no optimizer state for embedding.position.weight" in message
    assert "--no-load-optim" in message
    assert len(launch(*flags, "--no-load-optim").losses) == 2
    assert (
        "--freeze covers final_norm.bias only here" in launch(*flags, FREEZE, "final*bias").output
    )

    requeued = launch(TINY_JOB, DROPOUT, "--save-interval 2 --save", folder, check=False)
    assert "--freeze covers embedding.position.weight and others only there" in refusal(requeued)


def test_new_tokens_in_a_frozen_embedding_draw_a_warning(chat_model, tmp_path):
    write_rows(tmp_path / "chats.jsonl", conversations(2))
    flags = ("--pretrained-checkpoint", chat_model, "--data-path", tmp_path / "chats.jsonl")
    plan = "--seq-length 128 --train-iters 1 --lr 1e-3 --freeze embedding.* --add-special-tokens"
    job = launch(*flags, plan, *(f"<{n}>" for n in range(200)), command="sft")
    assert "WARNING: --freeze covers embedding.word.weight" in job.output
