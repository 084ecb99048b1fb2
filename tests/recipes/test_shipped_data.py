"""Fine-tuning on shards, compressed files and saved datasets is that on one plain file."""

import pytest

from megatron_lite.errors import DataError
from tests.data.dpo.pairs import pairs
from tests.data.files import compressed_shards, json_lines, save_to_disk
from tests.data.sft.chats import conversations, write_rows
from tests.recipes.sft_jobs import scores
from tests.support import launch

pytestmark = pytest.mark.slow

ROWS = conversations(20)


def three_forms(folder, rows):
    plain = write_rows(folder / "plain.jsonl", rows)
    return (
        plain,
        compressed_shards(folder / "d", rows),
        save_to_disk(folder / "s", rows[:7], rows[7:]),
    )


@pytest.mark.parametrize("streaming", ["", "--valid-streaming"])
def test_every_form_trains_and_scores_alike(jobs, tmp_path, streaming, capsys):
    def run(path):
        sets = ("--data-path", path, "--valid-data-path", path, "--test-data-path", path)
        job = jobs.run("--train-iters 2", streaming, *sets)
        return job.losses, scores(job), scores(job, "test")

    plain, download, saved = three_forms(tmp_path, ROWS)
    assert run(plain) == run(download) == run(download / "**/part-*") == run(saved)
    assert "left out .gitattributes and README.md" in capsys.readouterr().out


def test_a_run_on_shards_resumes_exactly_and_notices_a_new_shard(jobs, tmp_path):
    plain, download, _ = three_forms(tmp_path, ROWS)
    run = ("--train-iters 6 --save", tmp_path / "out", "--load", tmp_path / "out")
    first = jobs.run(*run, "--exit-interval 2 --data-path", download)
    (download / "README.md").write_text("This is no change to the data.")
    second = jobs.run(*run, "--exit-interval 4 --data-path", download)
    (download / "data" / "part-9.jsonl").write_bytes(json_lines(ROWS[:1]))
    with pytest.raises(DataError, match=r"contents of .*/d have changed"):
        jobs.run(*run, "--data-path", download)
    third = jobs.run(*run, "--data-path", plain)  # the same text, so the same dataset
    unbroken = jobs.run("--train-iters 6 --data-path", plain)
    assert first.losses + second.losses + third.losses == unbroken.losses


def test_a_copy_that_lacks_a_shard_draws_a_warning_on_resume(jobs, tmp_path, capsys):
    run = ("--train-iters 4 --exit-interval 1 --save", tmp_path / "out", "--load", tmp_path / "out")
    original, copy, faulty = (compressed_shards(tmp_path / name, ROWS) for name in "abc")
    (faulty / "data" / "part-0.jsonl.gz").unlink()
    warning = f"{faulty} has other contents, so it starts as a new file"
    for folder, count in [(original, 0), (copy, 0), (faulty, 1), (faulty, 0)]:
        jobs.run(*run, "--data-path", folder)
        errors = capsys.readouterr().err
        assert errors.count("WARNING") == errors.count(warning) == count


def test_an_empty_shard_and_a_validation_file_among_the_shards_draw_warnings(
    jobs, tmp_path, capsys
):
    folder = compressed_shards(tmp_path / "d", ROWS)
    held_out = folder / "data" / "part-0.jsonl.gz"
    (folder / "empty.jsonl").touch()
    jobs.run("--train-iters 1 --data-path", folder, "--valid-data-path", held_out)
    output = capsys.readouterr().out
    assert f"both read {held_out}" in output and "empty.jsonl is empty" in output


def test_dpo_reads_them_too_on_two_ranks(jobs, tmp_path):
    plain, download, saved = three_forms(tmp_path, pairs(12))

    def run(train, valid):
        sets = ("--data-path", train, "--valid-streaming --valid-data-path", valid)
        job = launch(*map(repr, jobs.flags("--train-iters 2", *sets)), ranks=2, command="dpo")
        return job.losses, scores(job)["valid"]

    (losses, score), (expected_losses, expected_score) = run(saved, download), run(plain, plain)
    assert (losses, score) == (expected_losses, pytest.approx(expected_score, rel=1e-5))
