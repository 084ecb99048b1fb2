"""`**` matches files at any depth, each once."""

import os

import pytest

from megatron_lite.data.patterns import matching_files
from megatron_lite.errors import ConfigError

FILES = ["deep/a.jsonl", "deep/x/b.jsonl", "deep/x/y[1]/c.jsonl", "deep/z.jsonl/d.jsonl"]


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*FILES, "deep/.git/e.jsonl", "deep/x/._b.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    "pattern",
    [
        "deep/**/*.jsonl",
        "**/*.jsonl",
        "deep/**",
        "deep/**.jsonl",
        "d*/**/**/*.jsonl",
        "./deep/**/*",
    ],
)
def test_every_spelling_matches_every_depth(pattern):
    assert matching_files("--input", pattern) == FILES


def test_a_single_star_matches_one_level(tmp_path):
    assert matching_files("--input", "deep/*/*.jsonl") == [FILES[1], FILES[3]]
    assert matching_files("--input", f"{tmp_path}/**/x/*.jsonl") == [str(tmp_path / FILES[1])]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "f.jsonl").touch()
    (tmp_path / "deep" / "zz").symlink_to("../elsewhere")
    for name in ("up", "up-again"):
        (tmp_path / "deep" / "x" / name).symlink_to("..")
    assert matching_files("--input", "deep/**/*.jsonl") == [*FILES, "deep/zz/f.jsonl"]


def test_a_folder_that_cannot_be_listed_is_named(monkeypatch):
    scandir = os.scandir

    def refuse_x(path):
        if str(path).endswith("x"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_x)
    with pytest.raises(ConfigError, match="deep/x cannot be listed: Permission denied"):
        matching_files("--input", "deep/**/*.jsonl")
