"""Boxes, checksums and the two JSON files: any content gives right values or a named error."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint import chunks, shard_files
from megatron_lite.checkpoint.chunks import covers_once, load_shards
from megatron_lite.checkpoint.settings import check_same_command, settings_of
from megatron_lite.errors import CheckpointError, Error
from megatron_lite.formats.manifest import Manifest, encode_manifest, read_manifest
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.state import Progress
from tests.checkpoint.fuzzing import mutated
from tests.checkpoint.support import iteration, refusal, train
from tests.support import golden, tiny_config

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


def write_manifest(folder, value):
    body = json.dumps(value, indent=1)[2:].encode()
    digest = hashlib.sha256(body).hexdigest()
    (folder / "checkpoint.json").write_bytes(f'{{"sha256": "{digest}",\n'.encode() + body)


def spans(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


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


def test_flipped_bytes_of_the_manifest_are_noticed(tmp_path):
    content = encode_manifest(MANIFEST)
    for at in [*range(120), *range(120, len(content), 13), len(content) - 1]:
        flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        (tmp_path / "checkpoint.json").write_bytes(flipped)
        with pytest.raises(CheckpointError, match=r"checkpoint\.json is damaged"):
            read_manifest(tmp_path)


@given(st.lists(st.tuples(spans(3), spans(2)), max_size=4))
def test_coverage_means_every_element_exactly_once(regions):
    counts = np.zeros((3, 2))
    for region in regions:
        counts[region] += 1
    boxes = [((r.start, c.start), (r.stop - r.start, c.stop - c.start)) for r, c in regions]
    assert covers_once((3, 2), boxes) == (counts == 1).all()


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


@given(st.data())
def test_any_manifest_is_read_or_is_a_named_error(written, data):
    value = json.loads(encode_manifest(MANIFEST))
    del value["sha256"]
    write_manifest(written[0], mutated(value, data))
    with suppress(Error):
        assert isinstance(read_manifest(written[0]).progress.iteration, int)


def test_the_settings_of_every_real_launch_script_are_read_back_unchanged(tmp_path):
    for case in golden("flagsets")["flagsets"]:
        config = parse(case["flags"], world_size=case["world_size"]).config
        manifest = replace(MANIFEST, settings=settings_of(config))
        (tmp_path / "checkpoint.json").write_bytes(encode_manifest(manifest))
        assert read_manifest(tmp_path) == manifest


def test_settings_can_be_gained_and_lost_between_versions(tmp_path):
    value = json.loads(encode_manifest(MANIFEST))
    del value["sha256"], value["settings"]["model"]["rotary_percent"]
    value["settings"]["expert_parallel_size"] = 1
    write_manifest(tmp_path, value)
    assert read_manifest(tmp_path) == MANIFEST

    purpose = value["settings"]["purpose"]
    purpose["renamed"] = purpose.pop("clip_grad")
    write_manifest(tmp_path, value)
    check_same_command(read_manifest(tmp_path).settings, CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"format_version": 1', '"format_version": 99', "format version 99"),
        ('"num_layers": 2', '"num_layers": 2, "num_experts": 8', "num_experts"),
        ('"LayerNorm"', '"DyT"', "normalization"),
        ('"run_id"', '"identity"', "run_id"),
    ],
)
def test_a_whole_manifest_that_is_not_understood_has_no_fallback(folder, old, new, named):
    newest = iteration(folder, 6)
    value = json.loads((newest / "checkpoint.json").read_text().replace(old, new))
    del value["sha256"]
    write_manifest(newest, value)
    job = train(folder, check=False)
    assert named in refusal(job)
    assert "written by a newer version of megatron_lite; upgrade" in refusal(job)
    assert "falling back" not in job.output
