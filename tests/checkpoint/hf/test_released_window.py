"""Release 0.1.0 stored no window for a Mistral, whose sequences it kept within the window.

That release made `version_1_window`, with `SAMPLE_PLAN --pretrained-checkpoint base`, from a random
Mistral with a `sliding_window` of 5. Never make it anew.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.hf.export import export_huggingface
from megatron_lite.checkpoint.settings import saved_model
from megatron_lite.formats.manifest import MANIFEST, encode_manifest, read_manifest
from tests.checkpoint import samples
from tests.checkpoint.models import NULL, PLAN, TOKENS, our_logits, their_logits
from tests.checkpoint.support import assert_same_logits, copied, hf_config_of, iteration, refusal
from tests.support import launch, words

RUN = f"{PLAN} {NULL} --lr-decay-style constant --train-iters 2 --save-interval 1 --seq-length 5"
ARCHITECTURE = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --kv-channels 16 --ffn-hidden-size 48 --max-position-embeddings 128
    --position-embedding-type rope --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights
"""
SAMPLE = Path(__file__).parents[1] / "version_1_window"
SAMPLE_PLAN = f"{samples.PLAN} {NULL} --seq-length 5"
SAMPLE_LOSSES = [4.7904687, 4.5320773, 4.4187003, 4.3698078, 4.4437807]


def test_the_sample_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write_inputs()
    run = copied(SAMPLE, tmp_path)
    job = launch(SAMPLE_PLAN, "--pretrained-checkpoint ./base --save-interval 3 --save", run)
    assert job.losses == pytest.approx(SAMPLE_LOSSES, rel=1e-5)
    assert read_manifest(iteration(run, 8)).settings.model.window_size == 4


def test_the_sample_exports_with_its_window(tmp_path):
    stored = json.loads((iteration(SAMPLE, 3) / MANIFEST).read_text())
    assert "window_size" not in stored["settings"]["model"]
    export_huggingface(iteration(SAMPLE, 3), out := tmp_path / "out", print)
    assert (hf_config_of(out)["model_type"], hf_config_of(out)["sliding_window"]) == ("mistral", 5)
    assert_same_logits(our_logits([["--pretrained-checkpoint", SAMPLE]])[0], their_logits(out))


@pytest.fixture(scope="module")
def released(models, tmp_path_factory):
    run = tmp_path_factory.mktemp("released") / "run"
    launch(RUN, "--pretrained-checkpoint", models / "mistral", "--exit-interval 1 --save", run)
    manifest = read_manifest(iteration(run, 1))
    model = replace(manifest.settings.model, window_size=None)
    manifest = replace(manifest, settings=replace(manifest.settings, model=model))
    assert manifest.format_version == 1
    (iteration(run, 1) / MANIFEST).write_bytes(encode_manifest(manifest))
    return run


def test_its_export_and_a_longer_run_have_the_window(models, released, tmp_path):
    expected = their_logits(models / "mistral")
    export_huggingface(iteration(released, 1), tmp_path / "out", print)
    assert_same_logits(their_logits(tmp_path / "out"), expected)
    assert_same_logits(our_logits([["--pretrained-checkpoint", released]], TOKENS)[0], expected)


def test_the_same_command_resumes_it(models, released, tmp_path):
    run = copied(released, tmp_path)
    job = launch(RUN, "--pretrained-checkpoint", models / "mistral", "--save", run)
    assert len(job.losses) == 1


def test_flags_without_a_window_resume_it_while_the_window_is_idle(released, tmp_path):
    command = (RUN, ARCHITECTURE, "--load", released, "--save", tmp_path / "more")
    assert len(launch(*command).losses) == 1
    assert read_manifest(iteration(tmp_path / "more", 2)).settings.model.window_size == 4
    longer = launch(*command[:-2], "--finetune --seq-length 6", check=False)
    assert "--window-size is 4 there" in refusal(longer)


def test_a_window_that_sets_the_rotary_base_is_never_idle(released):
    manifest = read_manifest(iteration(released, 1))
    model = replace(manifest.settings.model, window_size=4, window_rotary_base=50.0)
    manifest = replace(manifest, settings=replace(manifest.settings, model=model))
    config = parse(words(RUN, ARCHITECTURE, "--save", released), world_size=1).config
    assert saved_model(manifest, config) == model
