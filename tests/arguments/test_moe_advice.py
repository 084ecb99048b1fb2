"""The values that a refusal of a sparse model offers do work."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.errors import UserError
from tests.arguments.support import PRETRAIN, parsed

EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
GROUPS, GROUP_TOPK = "--moe-router-num-groups", "--moe-router-group-topk"
LIST = r"(\d+(?:, \d+)*(?: or \d+)?)"
# Each refusal's offer, and the flag that takes it.
OFFERS = {
    rf"^{EP} \d+ does not divide.*choose {LIST}": EP,
    rf"or an {EP} of {LIST}": EP,
    rf"^{EP}.*use {LIST} ranks": "ranks",
    rf"^{ETP}.*choose {LIST}": ETP,
    rf"give {ETP} {LIST}": ETP,
    rf"needs a {GROUPS}.*choose {LIST}": GROUPS,
    rf"^{GROUP_TOPK} \d+ cannot.*choose from {LIST}": GROUP_TOPK,
    rf"^{GROUP_TOPK} \d+ cannot.*choose from \d+ to {LIST}": GROUP_TOPK,
}


def refusal_of(switches, values):
    flags = (f"{flag} {value}" for flag, value in values.items() if flag != "ranks")
    try:
        parsed(PRETRAIN, "--sequence-parallel", *switches, *flags, ranks=values["ranks"])
    except UserError as error:
        return str(error)
    return None


def check_offers(switches, values):
    """Where a change of one flag can mend the command, each value offered for that flag does."""
    message = refusal_of(switches, values)
    if message is None:
        return
    offers = [(flag, m[1]) for offer, flag in OFFERS.items() if (m := re.search(offer, message))]
    assert offers or "leave the mapping out" in message, message
    for flag, listed in offers:
        others = (refusal_of(switches, values | {flag: int(n)}) for n in re.findall(r"\d+", listed))
        if failures := list(filter(None, others)):
            mends = [n for n in range(1, 13) if not refusal_of(switches, values | {flag: n})]
            assert not mends, (message, failures)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sets(st.sampled_from(["--disable-bias-linear", "--use-tp-pp-dp-mapping"])),
    st.tuples(*[st.integers(1, 2)] * 2, *[st.integers(1, 6)] * 3),
    st.sampled_from([4, 6]),
)
def test_the_sizes_offered_for_a_layout_work(switches, sizes, experts):
    tp, pp, dp, ep, etp = sizes
    layout = {"--tensor-model-parallel-size": tp, "--pipeline-model-parallel-size": pp}
    values = {**layout, "ranks": tp * pp * dp, EP: ep, ETP: etp, "--num-experts": experts}
    check_offers(sorted(switches), values)


@settings(max_examples=25)
@given(st.sampled_from([6, 8, 12]), st.integers(2, 6), st.integers(1, 7), st.integers(1, 4))
def test_the_sizes_offered_for_expert_groups_work(experts, k, groups, group_topk):
    values = {"--num-experts": experts, "--moe-router-topk": k, "ranks": 1}
    check_offers([], values | {GROUPS: groups, GROUP_TOPK: group_topk})
