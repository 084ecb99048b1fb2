"""Tiny jobs that save, and reading their checkpoints with the safetensors library alone."""

import hashlib
import json
import shutil

import torch
from safetensors.torch import load_file

from tests.support import TINY_JOB, launch

DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
TRACKER = "latest_checkpointed_iteration.txt"


def train(folder, *flags, **options):
    """The tiny job, saving every second step in `folder` and resuming from there."""
    saving = ("--save-interval 2 --save", folder, "--load", folder)
    return launch(TINY_JOB, *saving, *flags, **options)


def refusal(job, code=2):
    assert set(job.exit_codes) == {code}, job.output
    assert "Traceback" not in job.output
    return job.output[job.output.index("error: ") :]


def iteration(folder, number):
    return folder / f"iter_{number:07d}"


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("iter_" + "[0-9]" * 7))


def copied(source, parent):
    return shutil.copytree(source, parent / source.name)


def hf_config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(source, parent, **changes):
    """A copy of a Hugging Face model, with changes to its config.json."""
    folder = copied(source, parent)
    (folder / "config.json").write_text(json.dumps(hf_config_of(folder) | changes))
    return folder


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def flip_byte(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def tensors_in(checkpoint):
    """Every logical tensor, put together from the boxes as the manual describes them."""
    boxes = {}
    for path in checkpoint.glob("rank_*.safetensors"):
        for key, values in load_file(path).items():
            name, corner = key.split("@")
            edges = zip(map(int, corner.split(",")), values.shape, strict=True)
            boxes.setdefault(name, []).append((tuple(slice(a, a + n) for a, n in edges), values))
    assert boxes
    whole = {}
    for name, parts in boxes.items():
        shape = [max(at[axis].stop for at, _ in parts) for axis in range(parts[0][1].ndim)]
        whole[name] = torch.full(shape, torch.nan)
        for at, values in parts:
            whole[name][at] = values
    return whole


def assert_identical(first, second):
    torch.testing.assert_close(tensors_in(first), tensors_in(second), rtol=0, atol=0)


def assert_same_logits(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def write_manifest(folder, value):
    body = json.dumps(value, indent=1)[2:].encode()
    digest = hashlib.sha256(body).hexdigest()
    (folder / "checkpoint.json").write_bytes(f'{{"sha256": "{digest}",\n'.encode() + body)
