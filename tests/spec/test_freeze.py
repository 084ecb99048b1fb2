import pytest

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
        ("[" * 50_000, "final_norm.bias"),
    ],
    ids=lambda text: text[:30],
)
def test_a_pattern_that_matches_nothing_shows_real_names(pattern, shown):
    message = refusal(PRETRAIN, "--freeze embedding.*", pattern)
    assert f"--freeze {pattern[:100]!r} matches no tensor" in message
    assert shown in message.partition("such as")[2] and len(message) < 500


def test_freezing_everything_is_refused():
    assert "leaves nothing to train" in refusal(PRETRAIN, "--freeze *")
