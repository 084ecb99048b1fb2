"""Which checkpoints a folder offers, in which order, and whose they are."""

import pytest

from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.formats.folders import NEXT_TRACKER, TRACKER, find_checkpoints


@pytest.fixture
def root(tmp_path):
    for name in ("iter_0000002", "iter_0000004", "iter_10000000", "iter_0000003.replaced.1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "checkpoint.json").touch()
    return tmp_path


def iterations(root, step=None):
    found = find_checkpoints(str(root), step)
    return [int(folder.name.removeprefix("iter_")) for folder in found.candidates]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_the_tracker_names_the_first_candidate_and_older_ones_follow(root, encoding):
    (root / TRACKER).write_bytes("4\r\n".encode(encoding))
    assert iterations(root) == [4, 2]


def test_a_save_killed_before_it_replaced_the_tracker_counts(root):
    (root / TRACKER).write_text("2")
    (root / NEXT_TRACKER).write_text("4")
    assert iterations(root) == [4, 2]


def test_without_a_tracker_the_newest_comes_first_with_a_warning(root):
    assert iterations(root) == [10_000_000, 4, 2]
    assert find_checkpoints(str(root)).notes[0].startswith("WARNING")


def test_a_requested_step_is_the_only_candidate(root):
    assert iterations(root, 4) == [4]
    with pytest.raises(ConfigError, match=r"--ckpt-step 3: .* \[2, 4, 10000000\]"):
        iterations(root, 3)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (["rank_00000.safetensors"], "megatron_lite"),
        ([".metadata"], "megatron"),
        (["config.json", "model.safetensors"], "huggingface"),
        (["config.json"], None),
    ],
)
def test_the_kind_of_checkpoint_is_told_by_its_files(tmp_path, files, kind):
    for name in files:
        (tmp_path / name).touch()
    found = find_checkpoints(str(tmp_path))
    assert (found and found.kind) == kind


def test_a_tracker_with_no_checkpoint_is_not_an_empty_folder(tmp_path):
    (tmp_path / TRACKER).write_text("4")
    with pytest.raises(CheckpointError, match="names a checkpoint that is not there"):
        find_checkpoints(str(tmp_path))
