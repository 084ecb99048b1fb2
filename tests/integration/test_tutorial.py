"""The commands of docs/tutorial.md, as they stand."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.integration.launchers import SCRIPT_ENVIRON
from tests.integration.slurm import local_slurm
from tests.support import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```\s*```text\n(.*?)```", PAGE, re.DOTALL)
INSTALL = "make install && source .venv/bin/activate\n"


def follow(steps, clone, environ):
    """Run each block as a reader would, and find the lines that the page shows in its output."""
    folder = clone / "runs" / "tutorial"
    path = f"{clone}{os.pathsep}{environ['PATH']}"
    environ = environ | {"PATH": path, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    for commands, shown in steps:
        done = subprocess.run(
            ["bash", "-ec", commands.removeprefix(INSTALL)],
            cwd=folder if folder.exists() else clone,
            env=environ | {"CUDA_VISIBLE_DEVICES": ""},
            input="".join(re.findall(r"^> (.*\n)", shown, re.MULTILINE)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, f"{commands}\n{done.stdout}"
        if prompt := re.search(r"--prompt '(.*?)'", commands):
            shown = prompt[1]  # the rest depends on Python's version
        for part in re.split(r"\.\.\.|\n", re.sub(r"^> .*", "", shown, flags=re.MULTILINE)):
            assert without_numbers(part) in without_numbers(done.stdout), done.stdout


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.,]*(E[+-]\d+)?", "N", text).split())


def validation_losses(clone, name):
    lines = (clone / "runs" / "tutorial" / name).read_text().splitlines()
    return [record["loss"] for record in map(json.loads, lines) if record["event"] == "eval"]


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    assert len(STEPS) == PAGE.count("```sh")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (program := tmp_path / "megatron-lite").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -m megatron_lite "$@"\n'
    )
    program.chmod(0o755)
    *on_a_laptop, on_a_cluster = STEPS
    follow(on_a_laptop, tmp_path, SCRIPT_ENVIRON)
    losses = validation_losses(tmp_path, "pretrained.jsonl")
    assert losses[-1] < 4.5
    with local_slurm() as slurm:
        follow([on_a_cluster], tmp_path, slurm.environ)
    assert validation_losses(tmp_path, "cluster.jsonl") == pytest.approx(losses, rel=1e-3)
