"""The mixture-of-experts flags: what they derive, and each impossible combination's advice."""

import re
from argparse import ArgumentTypeError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.arguments.values import LayerPattern
from megatron_lite.errors import UserError
from tests.arguments.support import PRETRAIN, parsed, refusal
from tests.support import golden

MOE = f"{PRETRAIN} --num-experts 8 --disable-bias-linear"
SCRIPTS = {case["name"]: case for case in golden("flagsets_moe")["flagsets"]}


@pytest.mark.parametrize(
    ("name", "ep", "etp", "edp"),
    [
        ("mixtral_8x7b", 8, 1, 1),
        ("mixtral_8x22b_tp2pp8ep8vpp1_release", 8, 2, 1),
    ],
)
def test_megatrons_launch_scripts(name, ep, etp, edp):
    config = parse(SCRIPTS[name]["flags"], world_size=SCRIPTS[name]["world_size"]).config
    assert (config.layout.ep, config.layout.expert_tp, config.layout.expert_dp) == (ep, etp, edp)
    assert config.model.moe_ffn_hidden_size == config.model.ffn_hidden_size
    assert config.router.loss_coefficients == {"load_balancing_loss": 0.01}


@pytest.mark.parametrize(
    ("value", "layers"),
    [
        ("1", ()),
        ("2", (1, 0, 1, 0)),
        ("3", (1, 0, 0, 1)),
        ("'([0]*1+[1]*3)'", (0, 1, 1, 1)),
        ("'2 * [0, 1]'", (0, 1, 0, 1)),
        ("[1,1,1,1]", ()),
    ],
)
def test_which_layers_have_experts(value, layers):
    assert parsed(MOE, f"--moe-layer-freq {value}").config.model.moe_layer_freq == layers


lists = st.recursive(
    st.lists(st.integers(0, 1), max_size=3).map(lambda items: (str(items), items)),
    lambda inner: (
        st.builds(lambda a, b: (f"({a[0]}+{b[0]})", a[1] + b[1]), inner, inner)
        | st.builds(lambda a, n: (f"{a[0]}*{n}", a[1] * n), inner, st.integers(0, 3))
    ),
    max_leaves=4,
)


@given(lists)
def test_a_layer_list_means_what_it_does_in_python(case):
    assert LayerPattern()(case[0]) == tuple(case[1])


@pytest.mark.parametrize(
    "text",
    [
        "[2]",
        "[[1]]",
        "[1]*10**9",
        "[1]*99999999999",
        "[1]+1",
        "[f()]",
        "(" * 9999 + "[",
        "[1]+" * 9999,
    ],
    ids=lambda text: text[:15],
)
def test_any_other_expression_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="a list of at most"):
        LayerPattern()(text)


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--moe-router-topk 9", 1, "give 8 or less"),
        ("--moe-router-topk 1", 1, "add --moe-router-pre-softmax"),
        ("--moe-router-enable-expert-bias", 1, "add --moe-router-score-function sigmoid"),
        ("--moe-router-group-topk 1 --moe-router-num-groups 3", 1, "choose 1, 2 or 4\\."),
        ("--moe-router-group-topk 3 --moe-router-num-groups 4", 1, "choose from 1 to 2"),
        (
            "--moe-router-group-topk 1 --moe-router-num-groups 2 --moe-router-group-score-topk 9",
            1,
            "above the 4 experts of a group",
        ),
        ("--moe-layer-freq [0,1]", 1, "each of the model's 4 layers"),
        ("--moe-layer-freq [0]*4", 1, "at least one 1"),
        ("--moe-aux-loss-coeff 1 2", 1, "give 1, for aux_loss"),
        ("--moe-router-load-balancing-type aux_loss none", 1, "can be combined"),
        ("--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 1", 1, "keep one"),
        ("--moe-router-load-balancing-type quantile_balancing", 1, "quantile_balancing is not"),
        ("--moe-latent-size 8", 1, "--moe-latent-size is not supported"),
        ("--moe-apply-probs-on-input", 1, "--moe-apply-probs-on-input is not supported"),
        ("--moe-expert-capacity-factor 0", 1, "would drop every token"),
        ("--num-experts 60000", 1, "give 25000 or fewer"),
        ("--num-experts 0 --expert-model-parallel-size 2", 2, "add --num-experts"),
        ("--expert-model-parallel-size 3", 6, "--num-experts 8; choose 1 or 2"),
        ("--expert-model-parallel-size 4", 6, "use 4 or 8 ranks, or an .* of 1 or 2"),
        ("--expert-tensor-parallel-size 5", 10, "choose 1 or 2"),
        ("--tensor-model-parallel-size 2", 2, "needs --sequence-parallel"),
        (
            "--expert-model-parallel-size 2 --pipeline-model-parallel-size 2 "
            "--use-tp-pp-dp-mapping",
            4,
            "leave the mapping out",
        ),
    ],
)
def test_an_impossible_combination_is_refused_with_values_that_work(flags, ranks, message):
    assert re.search(message, refusal(MOE, flags, ranks=ranks))


@given(st.tuples(*[st.sampled_from([1, 2, 3, 4])] * 6))
def test_an_accepted_layout_gives_each_expert_whole_replicas(sizes):
    tp, cp, pp, dp, ep, etp = sizes
    flags = f"""--tensor-model-parallel-size {tp} --context-parallel-size {cp} --sequence-parallel
        --pipeline-model-parallel-size {pp} --expert-model-parallel-size {ep}
        --expert-tensor-parallel-size {etp}"""
    is_possible = 12 % (tp * cp) == 24 % (tp * cp) == 8 % ep == tp * cp * dp % (ep * etp) == 0
    try:
        layout = parsed(MOE, flags, ranks=tp * cp * pp * dp).config.layout
    except UserError:
        assert not is_possible
    else:
        assert is_possible
        assert etp * ep * layout.expert_dp * pp == layout.world_size


def test_a_dry_run_assumes_enough_ranks_for_the_experts():
    assert parsed(MOE, "--expert-model-parallel-size 4 --dry-run").config.layout.world_size == 4


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        (
            f"{PRETRAIN} --moe-router-topk 4",
            "--moe-router-topk has no effect without --num-experts",
        ),
        (MOE, "nothing balances the experts' load"),
        (
            f"{MOE} --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
            "--moe-router-bias-update-rate 0",
            "nothing balances the experts' load",
        ),
        (f"{MOE} --moe-router-num-groups 2", "has no effect without --moe-router-group-topk"),
        (f"{MOE} --moe-router-load-balancing-type none --moe-aux-loss-coeff 1", "under --moe-r"),
        (
            f"{MOE} --moe-router-score-function sigmoid --moe-router-pre-softmax",
            "other than softmax",
        ),
        (f"{MOE} --moe-token-dispatcher-type flex", "ignoring these hints"),
    ],
)
def test_what_has_no_effect_is_said(flags, note):
    assert note in "\n".join(parsed(flags).notes)


def test_expert_flags_leave_a_dense_model_as_it_is():
    flags = "--moe-router-topk 4 --moe-z-loss-coeff 1 --expert-tensor-parallel-size 4"
    assert parsed(PRETRAIN, flags).config == parsed(PRETRAIN).config
