"""`verify` compares Muon's updates, where a fault in gathering a matrix would show."""

from dataclasses import replace

import pytest

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.verify import compare_with_one_process
from megatron_lite.verify.miniature import miniature
from megatron_lite.verify.traces import TOLERANCE, trace_rank
from tests.support import TINY_JOB, words

JOB = f"{TINY_JOB} --optimizer dist_muon --tensor-model-parallel-size 2"


def orthogonalising_shards(config):
    return trace_rank(
        replace(config, optimizer=replace(config.optimizer, muon_tp_mode="blockwise"))
    )


def test_it_finds_shards_that_are_orthogonalised_apart():
    config = parse(words(JOB, "--muon-extra-scale-factor 1e-9"), world_size=2).config
    found = compare_with_one_process(miniature(config), orthogonalising_shards)
    wrong = [each for each in found if each.relative > TOLERANCE and each.iteration == 1]
    assert {each.kind for each in wrong} == {"weights"}
    assert "layers.1.mlp.down.weight" in {each.name for each in wrong}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "off"),
    [
        ("--muon-num-ns-steps 40 --muon-nesterov --bf16 --grad-reduce-in-bf16", "dropout off"),
        ("--muon-tp-mode blockwise --muon-scalar-optimizer lion", "blockwise Muon, Lion off"),
    ],
)
def test_a_sound_job_matches_and_what_cannot_be_compared_is_named(capsys, flags, off):
    assert cli.main(words("verify", JOB, flags, "--world-size 4")) == 0
    assert off in capsys.readouterr().out
