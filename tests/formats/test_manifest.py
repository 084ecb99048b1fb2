"""Any `checkpoint.json` gives the right values or a named error."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.checkpoint.settings import check_same_command, settings_of
from megatron_lite.errors import CheckpointError, Error
from megatron_lite.formats.manifest import Manifest, encode_manifest, read_manifest
from megatron_lite.state import Progress
from tests.checkpoint.fuzzing import mutated
from tests.checkpoint.support import write_manifest
from tests.support import golden, tiny_config

CONFIG = tiny_config()
MANIFEST = Manifest("run", Progress(3, 24), settings_of(CONFIG), CONFIG.tokenizer, "fingerprint")


def test_flipped_bytes_of_the_manifest_are_noticed(tmp_path):
    content = encode_manifest(MANIFEST)
    for at in [*range(120), *range(120, len(content), 13), len(content) - 1]:
        flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        (tmp_path / "checkpoint.json").write_bytes(flipped)
        with pytest.raises(CheckpointError, match=r"checkpoint\.json is damaged"):
            read_manifest(tmp_path)


@given(st.data())
def test_any_manifest_is_read_or_is_a_named_error(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("manifest")
    value = json.loads(encode_manifest(MANIFEST))
    del value["sha256"]
    write_manifest(folder, mutated(value, data))
    with suppress(Error):
        assert isinstance(read_manifest(folder).progress.iteration, int)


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
    check_same_command(read_manifest(tmp_path), CONFIG)
