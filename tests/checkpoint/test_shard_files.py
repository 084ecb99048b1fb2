"""Rank files and their index: any content gives the right values or a named error."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.checkpoint import chunks, shard_files
from megatron_lite.checkpoint.chunks import load_shards
from megatron_lite.checkpoint.settings import settings_of
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.manifest import Manifest
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.state import Progress
from tests.checkpoint.fuzzing import mutated, spans
from tests.support import tiny_config

CONFIG = tiny_config()
MANIFEST = Manifest("run", Progress(3, 24), settings_of(CONFIG), CONFIG.tokenizer, "fingerprint")
MATRIX = torch.arange(40 * 24.0).view(40, 24)
SHAPES = {"w": (40, 24)}


def write(folder, cuts=(0, 100, 500, 960)):
    """MATRIX as flat ranges on several ranks, in blocks of 16 elements."""
    whole = ShardedTensor("w", (40, 24), (0, 0), MATRIX)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_files, "BLOCK_BYTES", 64)
        written = [
            shard_files.write_rank_file(folder, rank, [*whole.flat_range(a, MATRIX.view(-1)[a:b])])
            for rank, (a, b) in enumerate(pairwise(cuts))
        ]
        return shard_files.encode_index(folder, SHAPES, written)


def read(folder, index, rows=slice(0, 40), columns=slice(0, 24)):
    (folder / "index.json").write_bytes(index)
    manifest = replace(MANIFEST, index_sha256=hashlib.sha256(index).hexdigest())
    values = torch.full_like(MATRIX[rows, columns], torch.nan)
    shard = ShardedTensor("w", (40, 24), (rows.start, columns.start), values)
    load_shards([shard], shard_files.open_chunks(folder, manifest, SHAPES))
    return values


@given(st.sets(st.integers(1, 959), max_size=3), spans(40), spans(24))
def test_any_box_can_be_read_from_any_sharding(tmp_path_factory, cuts, rows, columns):
    folder = tmp_path_factory.mktemp("boxes")
    index = write(folder, [0, *sorted(cuts), 960])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "READ_ELEMENTS", 100)
        assert torch.equal(read(folder, index, rows, columns), MATRIX[rows, columns])


def test_a_rank_reads_and_verifies_only_the_blocks_of_its_own_slice(tmp_path):
    index = write(tmp_path, (0, 720, 960))
    (tmp_path / "rank_00001.safetensors").unlink()
    path = tmp_path / "rank_00000.safetensors"
    content, row = path.read_bytes(), 24 * 4
    path.write_bytes(
        content[: -30 * row] + bytes(10 * row) + content[-20 * row : -10 * row] + bytes(10 * row)
    )
    assert torch.equal(read(tmp_path, index, slice(10, 20)), MATRIX[10:20])
    with pytest.raises(CheckpointError, match="a checksum of w does not match"):
        read(tmp_path, index, slice(10, 21))


def test_every_flipped_byte_of_a_rank_file_is_noticed(tmp_path):
    index = write(tmp_path, (0, 50, 960))
    path = tmp_path / "rank_00000.safetensors"
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(CheckpointError, match=r"rank_00000\.safetensors is damaged"):
            read(tmp_path, index)


def test_a_hole_or_an_overlap_is_refused_when_saving(tmp_path):
    for cuts in [(0, 100, 959), (0, 500, 400, 960)]:
        with pytest.raises(CheckpointError, match="the boxes of w do not cover it exactly once"):
            write(tmp_path, cuts)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder, json.loads(write(folder))


@given(st.data())
def test_any_index_gives_the_right_values_or_a_named_error(written, data):
    folder, index = written
    with suppress(CheckpointError):
        assert torch.equal(read(folder, json.dumps(mutated(index, data)).encode()), MATRIX)


@pytest.mark.parametrize("text", [b"", b"\xff\xfe\x00", b"[" * 100_000, b"1" * 10_000, b"[]"])
def test_an_index_that_is_no_index_is_a_named_error(text):
    with pytest.raises(CheckpointError, match=r"index\.json"):
        shard_files.parse_index(text, Path("index.json"))


def test_an_index_cannot_point_outside_its_folder(written):
    folder, index = written
    text = json.dumps(index).replace("rank_00001", f"../{folder.name}/rank_00001")
    with pytest.raises(CheckpointError, match="outside itself"):
        read(folder, text.encode())
