"""A file system that fails a read: the run tries again or fails, and never goes back."""

import errno
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_lite import cli
from megatron_lite.formats import storage
from tests.checkpoint.models import NULL, our_logits
from tests.checkpoint.support import DROPOUT, TRACKER, contents, iteration, refusal, train

QUICK = (0.0, 0.0, 0.0)


def failing(fails, code, rank, argv):
    """Fail this rank's opens, listings and stats for which `fails(path, earlier tries)` holds."""
    tries, stat = Counter(), os.stat

    def check(kind, path):
        tries[kind, str(path)] += 1
        if fails(str(path), tries[kind, str(path)] - 1):
            raise OSError(code, os.strerror(code), path)

    def watch(event, arguments):
        if event in ("os.listdir", "os.scandir") or (event == "open" and arguments[1] == "r"):
            check(event, arguments[0])

    def checked_stat(path, **options):
        check("stat", path)
        return stat(path, **options)

    storage.RETRY_DELAYS = QUICK
    if not dist.is_initialized() or dist.get_rank() == rank:
        os.stat = checked_stat
        sys.addaudithook(watch)
    return cli.main(argv)


def first_tries(folder, path, earlier):
    return path.startswith(str(folder)) and ".partial" not in path and earlier < 1


def always(ending, path, earlier):
    return path.endswith(ending)


@pytest.mark.parametrize(("code", "rank"), [(errno.ESTALE, 0), (errno.EIO, 1)])
def test_a_passing_error_on_every_path_changes_nothing(unbroken, folder, code, rank):
    (folder / TRACKER).write_text("4")
    main = partial(failing, partial(first_tries, folder), code, rank)
    job = train(folder, DROPOUT, "--use-distributed-optimizer", main=main, ranks=2)
    assert f"{os.strerror(code)}; trying again" in job.output and "WARNING" not in job.output
    assert job.losses == unbroken[1].losses[4:]


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        (TRACKER, "", 1),
        ("iter_0000006", "", 1),
        ("iter_0000006/checkpoint.json", "--use-checkpoint-args", 1),
        ("iter_0000006/checkpoint.json", "--ckpt-step 2", 1),
        ("iter_0000006/index.json", "", 1),
        ("iter_0000006/rank_00001.safetensors", "", 2),
    ],
)
def test_a_lasting_error_fails_the_run_and_loads_nothing_older(folder, name, flags, ranks):
    before, main = contents(folder), partial(failing, partial(always, name), errno.EIO, 1)
    job = train(folder, flags, main=main, ranks=ranks, check=False)
    assert f"cannot read {folder / name}: Input/output error (tried 4" in refusal(job, code=1)
    assert "falling back" not in job.output and contents(folder) == before


def with_stale_cache(checkpoint, listings, argv):
    """Rank 1 does not see a file of this checkpoint until it has listed the folder so often."""
    listdir, stat, hidden = os.listdir, os.stat, checkpoint / "rank_00001.safetensors"

    def stale_listdir(path="."):
        nonlocal listings
        is_stale = Path(path) == checkpoint and listings > 0
        listings -= is_stale
        return [name for name in listdir(path) if not (is_stale and name == hidden.name)]

    def stale_stat(path, **options):
        return stat(f"{path}.unseen" if path == hidden and listings > 0 else path, **options)

    storage.RETRY_DELAYS = QUICK
    if dist.get_rank() == 1:
        os.listdir, os.stat = stale_listdir, stale_stat
    return cli.main(argv)


def test_a_file_that_one_node_does_not_see_yet_is_not_damage(folder):
    late, never = (partial(with_stale_cache, iteration(folder, 6), n) for n in (2, 99))
    assert "] at iteration 6\n" in train(folder, main=late, ranks=2).output
    job = train(folder, main=never, ranks=2, check=False)
    assert "ranks 0 and 1 see different files" in refusal(job, code=1)


@pytest.mark.parametrize("family", ["gpt2", "llama2"])  # in one file, and in several
def test_an_import_tries_again_too(models, monkeypatch, capsys, family):
    command = [[NULL, "--pretrained-checkpoint", models / family]]
    (expected,), open_file, opened = our_logits(command), Path.open, set()

    def stale_at_first(path, *arguments, **options):
        if path.is_relative_to(models) and path not in opened:
            opened.add(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(storage, "RETRY_DELAYS", QUICK)
    monkeypatch.setattr(Path, "open", stale_at_first)
    assert torch.equal(our_logits(command)[0], expected)
    assert ".safetensors: Stale file handle; trying again" in capsys.readouterr().err
