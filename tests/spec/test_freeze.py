import pytest

from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.planner.steps import flops_per_step
from megatron_lite.spec.freeze import describe_frozen
from megatron_lite.spec.model import spec_of
from tests.arguments.support import PRETRAIN, parsed, refusal


def test_patterns_match_whole_names_as_a_shell_would():
    config = parsed(PRETRAIN, "--freeze layers.[0].mlp.*.weight final_norm.????").config
    assert spec_of(config).frozen == (
        "layers.0.mlp.up.weight",
        "layers.0.mlp.down.weight",
        "final_norm.bias",
    )


@pytest.mark.parametrize(
    ("pattern", "shown"),
    [
        ("layers.0", "layers.0."),
        ("*.q_proj.*", "embedding.word.weight"),
        ("layers.1.attn.q.weight", "layers.1.attention.q.weight"),
        ("output.weight", "embedding.word.weight"),  # the embeddings are tied
        ("[" * 500, "final_norm.bias"),
    ],
    ids=lambda text: text[:30],
)
def test_a_pattern_that_matches_nothing_shows_real_names(pattern, shown):
    message = refusal(PRETRAIN, "--freeze embedding.*", pattern)
    assert f"--freeze {pattern[:100]!r} matches no tensor" in message
    assert shown in message.partition("such as")[2] and len(message) < 500


def test_a_huge_pattern_is_refused_before_it_is_matched():
    flags = "--pipeline-model-parallel-size 2 --balance-pipeline-stages --dry-run --freeze"
    message = refusal(PRETRAIN, flags, "[" * 50_000)
    assert "is over 500 characters" in message and len(message) < 500


def test_a_range_of_numbers_is_refused_and_not_read_as_digits():
    assert "is one digit and not a range" in refusal(PRETRAIN, "--freeze layers.[0-15].*")


def test_a_repeated_flag_adds_patterns_and_the_summary_names_the_layers():
    flags = "--num-layers 12 --freeze layers.[0-2].* --freeze layers.10.* *.11.mlp.up.bias"
    assert describe_frozen(parsed(PRETRAIN, flags).config).endswith("(all of layers 0-2, 10)")


def test_the_plan_of_an_evaluation_counts_its_own_batches_and_no_backward_pass():
    def config(*flags):
        return parsed(
            PRETRAIN, "--global-batch-size 8 --eval-iters 1", *flags
        ).config.with_vocabulary(99)

    assert 3 * flops_per_step(config("--skip-train")) == flops_per_step(config())
    large = next(
        memory_per_stage(config("--skip-train --micro-batch-size 1 --eval-micro-batch-size 8"))
    )
    assert large == next(memory_per_stage(config("--skip-train --micro-batch-size 8")))
    assert large.gradients == large.optimizer == 0


def test_freezing_everything_is_refused():
    assert "leaves nothing to train" in refusal(PRETRAIN, "--freeze *")
