"""--pipeline-model-parallel-layout: its grammar, its checks, and the stages that it gives."""

import json
import time
from argparse import ArgumentTypeError
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.pipeline_layout import PipelineLayout
from megatron_lite.planner.advice import describe_best_layouts, plan_record
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.flops import model_flops, sample_counts
from megatron_lite.spec.layout_checks import check_layout
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.stages import (
    all_layers_of_rank,
    embedding_ranks,
    end_parameters_of_rank,
    layers_per_stage,
    rank_flops,
)
from megatron_lite.verify.miniature import miniature
from tests.arguments.support import PRETRAIN, parsed, refusal

FLAG, PP = "--pipeline-model-parallel-layout", "--pipeline-model-parallel-size"
JOB = f"{PRETRAIN} --position-embedding-type rope"
NAMES = {"E": "embedding", "t": "decoder", "m": "mtp", "L": "loss"}
read = PipelineLayout()


@pytest.mark.parametrize(
    ("typed", "written_out"),
    [
        ("Et*2|(tt|)*5t|tmL", "Ett|tt|tt|tt|tt|tt|t|tmL"),
        ("Et*3|(tt|)*2,m|L", "Ettt|tt|tt|m|L"),
        ("E(|t*2)*2|*2L", "E|tt|tt||L"),
        ("E((t|)*2t*0)*2(L)", "Et|t|t|t|L"),
        ('"E t | t L"\n', "Et|tL"),
        ("[['embedding', 'Decoder'], [], ['mtp', 'loss',],]", "Et||mL"),
    ],
)
def test_the_grammar(typed, written_out):
    assert read(typed) == written_out


def repeated(inner):
    def group(parts, n):
        return f"({','.join(t for t, _ in parts)})*{n}", "".join(w for _, w in parts) * n

    return st.builds(group, st.lists(inner, max_size=3), st.integers(0, 3))


SYMBOLS = st.builds(
    lambda s, n: (f"{s}*{n}" if n != 1 else s, s * n), st.sampled_from("EtmL|"), st.integers(0, 4)
)


@given(st.recursive(SYMBOLS, repeated, max_leaves=6))
def test_repeats_are_written_out_and_the_list_form_agrees(pair):
    typed, written_out = f"E{pair[0]}L", f"E{pair[1]}L"
    as_list = json.dumps([[NAMES[symbol] for symbol in stage] for stage in written_out.split("|")])
    assert read(typed) == read(written_out) == read(as_list) == written_out


@given(st.text("EtmL|()*,019[]x٣ ", max_size=20))
def test_any_text_is_read_or_refused(text):
    with suppress(ArgumentTypeError):
        assert set(read(text)) <= set("EtmL|")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("Et|xL", "unexpected 'x'"),
        ("Et*|L", r"unexpected '\*'"),
        ("Et*2*2L", r"unexpected '\*2'"),
        ("Et)L", r"unexpected '\)'"),
        ("E(tL", "not closed"),
        (" ", "is empty"),
        ("[embedding, loss]", "no list of lists"),
        ("[[embedding], [encoder]]", "'encoder', which is none of"),
        pytest.param("Et*999999999L", "over 30,000 symbols", id="a huge count"),
        pytest.param("((t*999)*999)*999", "over 30,000 symbols", id="nested counts"),
        pytest.param("(t*29000)*0" * 15_000, "over 30,000 symbols", id="removed again"),
        pytest.param("[" + "[mtp]," * 31_000 + "]", "over 30,000 symbols", id="a long list"),
        pytest.param("(" * 100_000, "nested over 16", id="deep"),
        pytest.param("[" * 100_000, "no list of lists", id="a deep list"),
        pytest.param("t" * 10**7, "over 200,000 characters", id="long"),
    ],
)
def test_a_mistake_is_named_quickly(typed, message):
    started = time.process_time()
    with pytest.raises(ArgumentTypeError, match=message) as caught:
        read(typed)
    assert time.process_time() - started < 1 and len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tEtt|tL", "must begin with E and end with L"),
        ("|EttttL", "must begin with E and end with L"),
        ("Ettt|mtL --mtp-num-layers 1", "no t after an m"),
        ("Ett|tL", "has 3 layers (t), and --num-layers is 4"),
        ("Ett|ttmL", "has 1 MTP layers (m), and --mtp-num-layers is 0"),
        ("Ett|ttL --mtp-num-layers 1", "has 0 MTP layers (m), and --mtp-num-layers is 1"),
        ("Ettttm|mL --mtp-num-layers 2", "put them all on one"),
        ("Et|t|ttL", f"3 stages, which is no multiple of {PP} 2; give it 2 or 4 stages"),
        ("Ett|ttL --balance-pipeline-stages", "keep one"),
        ("Ett|ttL --decoder-last-pipeline-num-layers 2", "keep one"),
        ("Ett|ttL --num-virtual-stages-per-pipeline-rank 1", "keep one"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(flags, message):
    said = refusal(JOB, PP, 2, FLAG, flags, ranks=2)
    assert message in said and FLAG in said


def test_without_a_pipeline_the_layout_draws_a_note():
    invocation = parsed(JOB, FLAG, "Ett|ttL")
    assert f"{FLAG} has no effect without {PP} above 1" in invocation.notes
    assert layers_per_stage(invocation.config) == [4]


@pytest.mark.parametrize(
    "value",
    ["E|t*4|(|)L", "[[embedding], [decoder, decoder, decoder, decoder], [], [loss]]"],
)
def test_a_config_file_takes_both_forms(value, tmp_path):
    (path := tmp_path / "run.yaml").write_text(f"pipeline_model_parallel_layout: {value}\n")
    config = parsed(JOB, PP, 2, "--config", path, ranks=2).config
    assert (layers_per_stage(config), config.layout.virtual_stages) == ([0, 4, 0, 0], 2)


def test_the_plan_follows_the_layout_and_the_search_replaces_it():
    flags = f"--num-layers 14 --mtp-num-layers 1 {PP} 4 {FLAG} Et*2|(tt|)*5t|tmL"
    config = parsed(JOB, flags, ranks=4).config.with_vocabulary(100)
    assert plan_record(config)["layers_per_stage"] == [2, 2, 2, 2, 2, 2, 1, 1]
    assert f"remove {FLAG}:" in "".join(describe_best_layouts(config, 1, [PP, FLAG]))


@st.composite
def layouts(draw):
    pp, chunks, depths = draw(st.integers(2, 5)), draw(st.integers(1, 3)), draw(st.integers(0, 3))
    symbols = ["t"] * draw(st.integers(1, 9)) + ["m" * depths]
    for _ in range(pp * chunks - 1):
        symbols.insert(draw(st.integers(0, len(symbols))), "|")
    return pp, f"E{''.join(symbols)}L"


@given(layouts(), st.booleans())
def test_any_layout_places_everything_once_and_shrinks_for_verify(pp_and_layout, untied):
    pp, layout = pp_and_layout
    sizes = f"--num-layers {layout.count('t')} --mtp-num-layers {layout.count('m')} {PP} {pp}"
    tying = "--untie-embeddings-and-output-weights" * untied
    config = parsed(JOB, sizes, tying, FLAG, layout, ranks=pp).config.with_vocabulary(100)
    spec = spec_of(config)

    held = [
        end_parameters_of_rank(config, rank)
        | {p for n in all_layers_of_rank(config, rank) for p in spec.all_layers[n].parameters}
        for rank in range(pp)
    ]
    for parameter in spec.parameters.values():
        ranks = [rank for rank in range(pp) if parameter in held[rank]]
        is_shared = parameter is spec.word_embedding
        assert ranks == embedding_ranks(config) if is_shared else len(ranks) == 1
    sample = sample_counts(spec, 24)
    assert sum(rank_flops(config, r, sample) for r in range(pp)) == model_flops(spec, sample)

    small = miniature(config)
    check_layout(small, all_batch_sizes(small.training))
    shrunk = small.layout.pipeline_model_parallel_layout
    assert shrunk.count("|") + 1 == small.layout.pp * small.layout.virtual_stages
    assert (shrunk.count("t"), shrunk.count("m")) == (
        small.model.num_layers,
        len(spec_of(small).mtp),
    )
    for feature in ("m|", "mL", "|L", "|m"):
        assert (feature in shrunk) == (feature in layout)
