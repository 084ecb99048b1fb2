"""Megatron itself loads our exports and computes what we do, and we load what it saves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint.megatron_models import MODELS, SIZES, TOKENS, export, our_outputs, save_model
from tests.checkpoint.models import NULL
from tests.checkpoint.support import assert_same_logits
from tests.support import words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    """A folder of runs, exports and Megatron's checkpoints, and Megatron's outputs for each."""
    if not (installed := os.environ.get("MEGATRON_LITE_MEGATRON_CORE")):
        pytest.skip("MEGATRON_LITE_MEGATRON_CORE is not set")
    root, jobs = tmp_path_factory.mktemp("megatron"), {}
    for name, flags in MODELS.items():
        exported = export(save_model(root / name, flags), root / f"{name}-export")
        # The local layers must find all that they ask for.
        jobs[f"{name}-export"] = [*exported, "--dist-ckpt-strictness", "raise_unexpected"]
        saving = ("--save-interval 1 --save", root / f"{name}-saved")
        jobs[f"{name}-saved"] = words(SIZES, NULL, flags, *saving)
    torch.save((TOKENS, jobs), root / "jobs.pt")
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("megatron_on_cpu.py"), root],
        env=os.environ | {"PYTHONPATH": str(Path(installed).resolve()), "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return root, torch.load(root / "outputs.pt")


def assert_same_outputs(ours, theirs):
    assert isinstance(theirs, dict), theirs
    assert ours.keys() == theirs.keys()
    theirs["logits"] = theirs["logits"][..., :101]
    for key in ours:
        assert_same_logits(ours[key], theirs[key])


@pytest.mark.parametrize("name", MODELS)
def test_megatron_loads_an_export_by_its_flags(megatron, name):
    root, outputs = megatron
    ours = our_outputs("--pretrained-checkpoint", root / name)
    assert_same_outputs(ours, outputs[f"{name}-export"])


@pytest.mark.parametrize("name", MODELS)
def test_we_load_what_megatron_saves(megatron, name):
    root, outputs = megatron
    theirs = outputs[f"{name}-saved"]
    assert isinstance(theirs, dict), theirs
    ours = our_outputs(SIZES, NULL, MODELS[name], "--pretrained-checkpoint", root / f"{name}-saved")
    assert_same_outputs(ours, theirs)
