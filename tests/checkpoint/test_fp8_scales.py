"""Delayed FP8 scales in checkpoints, with the double of Transformer Engine that rounds to FP8.

Never make the sample `version_2_fp8` anew. It was made in an empty folder by
`python -m tests.checkpoint.test_fp8_scales`, which also prints the losses of the unbroken run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_lite import cli
from tests.checkpoint.support import assert_identical, flip_byte, iteration, tensors_in
from tests.data.support import write_documents
from tests.kernels.doubles import TRANSFORMER_ENGINE, With
from tests.support import TINY_JOB, launch

WITH_TE = With([TRANSFORMER_ENGINE])
FP8 = "--fp8-format hybrid --fp8-amax-history-len 6 --fp8-amax-compute-algo max"
JOB = f"""{TINY_JOB} --num-layers 4 --seq-length 32 --max-position-embeddings 32 --train-iters 4
    --micro-batch-size 1 --global-batch-size 4 --save-interval 1 --distributed-backend gloo"""
NO_SCALES = "holds no FP8 scales"
Q, UP = "layers.3.attention.q.weight", "layers.3.mlp.up.weight"

SAMPLE = Path(__file__).parent / "version_2_fp8"
SAMPLE_LOSSES = [3.5345223, 3.3620033, 3.2630967]
SAMPLE_JOB = """
    --num-layers 1 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 16
    --seq-length 16 --max-position-embeddings 16 --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 41 --data-path tokens --split 100,0,0 --eval-iters 0
    --micro-batch-size 4 --global-batch-size 4 --train-iters 6 --optimizer sgd --lr 0.5
    --fp8-format e4m3 --fp8-amax-history-len 4 --fp8-amax-compute-algo max
    --log-interval 1 --distributed-backend gloo
"""


def train(folder, *flags, ranks=1):
    return launch(JOB, "--save", folder, *flags, ranks=ranks, main=WITH_TE)


def scales_in(checkpoint):
    return {name: x for name, x in tensors_in(checkpoint).items() if name.startswith("fp8_")}


def version_of(checkpoint):
    return json.loads((checkpoint / "checkpoint.json").read_text())["format_version"]


def saved_again(source, folder, *flags, ranks=1):
    """Resume iteration 2, pass over the next batch, and save: the scales as they were loaded."""
    skip = "--iterations-to-skip 3 --exit-interval 3"
    train(folder, "--load", iteration(source, 2), skip, *flags, ranks=ranks)
    return scales_in(iteration(folder, 3))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, FP8)
    return folder


def test_a_resumed_run_is_the_unbroken_one(unbroken, tmp_path):
    job = train(tmp_path, FP8, "--load", iteration(unbroken, 2), "--async-save")
    assert NO_SCALES not in job.output and version_of(iteration(tmp_path, 4)) == 2
    assert_identical(iteration(unbroken, 4), iteration(tmp_path, 4))


def test_the_stored_scales_are_those_of_the_stored_history(unbroken):
    stored, before = tensors_in(iteration(unbroken, 2)), tensors_in(iteration(unbroken, 1))
    history, largest = stored[f"fp8_amax_history.{UP}"], torch.tensor([448, 448, 57344])
    torch.testing.assert_close(stored[f"fp8_scale.{UP}"][1], largest[1] / history[:, 1].max())
    assert (stored[f"fp8_scale.{UP}"] * history.amax(dim=0) <= largest * 1.0001).all()
    assert (stored[f"fp8_scale.{UP}"] > 1).all() and before[UP].abs().max() in history[:, 1]
    assert torch.equal(stored[f"fp8_scale.{Q}"], stored[f"fp8_scale.{Q.replace('.q.', '.v.')}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer",
        """--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
        """--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
        --freeze *.k.* embedding.*""",
    ],
    ids=["tp-dp", "interleaved", "frozen"],
)
def test_they_resume_exactly_in_a_layout_and_pass_between_layouts(unbroken, tmp_path, layout):
    theirs = tmp_path / "unbroken"
    train(theirs, FP8, layout, ranks=4)
    train(tmp_path / "resumed", FP8, layout, "--load", iteration(theirs, 2), ranks=4)
    assert_identical(iteration(theirs, 4), iteration(tmp_path / "resumed", 4))

    loaded = saved_again(unbroken, tmp_path / "to", FP8, layout, ranks=4)
    torch.testing.assert_close(loaded, scales_in(iteration(unbroken, 2)), rtol=0, atol=0)

    loaded = saved_again(theirs, tmp_path / "from", FP8, "--no-load-optim")
    expected = scales_in(iteration(theirs, 2))
    assert torch.equal(loaded[f"fp8_amax_history.{UP}"], expected[f"fp8_amax_history.{UP}"])
    # In one product, q, k and v need a scale at which none of them overflows.
    smallest = torch.stack([expected[f"fp8_scale.{Q.replace('.q.', f'.{m}.')}"] for m in "qkv"])
    assert torch.equal(loaded[f"fp8_scale.{Q}"], smallest.amin(dim=0))


@pytest.mark.slow
def test_each_expert_has_scales_that_resume_exactly_and_pass_between_layouts(tmp_path):
    sparse = f"""{FP8} --num-layers 2 --num-experts 4 --moe-ffn-hidden-size 32 --swiglu
        --disable-bias-linear"""
    ep, source = "--expert-model-parallel-size 2", tmp_path / "unbroken"
    train(source, sparse, ep, ranks=4)
    train(tmp_path / "resumed", sparse, ep, "--load", iteration(source, 2), ranks=4)
    assert_identical(iteration(source, 4), iteration(tmp_path / "resumed", 4))

    # The experts at the same place on each rank share their amaxes.
    stored, before = scales_in(iteration(source, 2)), tensors_in(iteration(source, 1))
    for place in range(2):
        names = [f"layers.1.mlp.experts.{number}.down.weight" for number in (place, place + 2)]
        largest = max(before[name].abs().max() for name in names)
        assert all(largest in stored[f"fp8_amax_history.{name}"][:, 1] for name in names)

    alone = tmp_path / "alone"
    train(alone, sparse, "--exit-interval 2")
    loaded = saved_again(
        alone, tmp_path / "to", sparse, ep, "--expert-tensor-parallel-size 2", ranks=4
    )
    torch.testing.assert_close(loaded, scales_in(iteration(alone, 2)), rtol=0, atol=0)
    torch.testing.assert_close(
        saved_again(source, tmp_path / "from", sparse), stored, rtol=0, atol=0
    )


@pytest.mark.slow
def test_latent_attention_follows_fp32_and_resumes_with_a_scale_for_each_matrix(tmp_path):
    latent = """--multi-latent-attention --q-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 16
        --v-head-dim 8 --qk-layernorm --num-layers 2 --optimizer sgd --lr 0.1 --init-method-std 0.1
        --tensor-model-parallel-size 2 --sequence-parallel"""
    source, exact = tmp_path / "unbroken", tmp_path / "fp32"
    train(source, FP8, latent, ranks=2)
    train(tmp_path / "resumed", FP8, latent, "--load", iteration(source, 2), ranks=2)
    assert_identical(iteration(source, 4), iteration(tmp_path / "resumed", 4))

    train(exact, latent, ranks=2)
    ours, plain = ([tensors_in(iteration(f, n)) for n in (3, 4)] for f in (source, exact))
    for matrix in ("q_down", "q_up", "kv_down", "kv_up", "proj"):
        name = f"layers.1.attention.{matrix}.weight"
        assert (ours[1][f"fp8_scale.{name}"] > 1).all()
        update, expected = (after[name] - before[name] for before, after in (ours, plain))
        assert (update - expected).norm() < 0.3 * expected.norm()  # E5M2 has two bits of mantissa


@pytest.mark.parametrize(
    ("flags", "factors", "rows"),
    [
        ("--fp8-margin 2 --fp8-amax-history-len 3", [0.25] * 3, [0, 4, 5]),
        ("--fp8-format e4m3 --fp8-amax-history-len 8", [1, 1, 2**-7], [0, 0, 0, 1, 2, 3, 4, 5]),
    ],
)
def test_other_fp8_flags_convert_them(unbroken, tmp_path, flags, factors, rows):
    loaded, stored = saved_again(unbroken, tmp_path, FP8, flags), scales_in(iteration(unbroken, 2))
    scale, history = f"fp8_scale.{UP}", f"fp8_amax_history.{UP}"
    assert torch.equal(loaded[scale], stored[scale] * torch.tensor(factors))
    assert torch.equal(loaded[history], stored[history][rows]) and not stored[history][0].any()


def test_a_run_can_leave_delayed_scaling_and_come_back(unbroken, tmp_path):
    job = train(tmp_path, "--load", iteration(unbroken, 1), "--exit-interval 2")
    assert job.output.count("FP8 scales are not used") == 1
    assert version_of(iteration(tmp_path, 2)) == 1 and not scales_in(iteration(tmp_path, 2))

    job = train(tmp_path, FP8, "--load", tmp_path)
    assert job.output.count(NO_SCALES) == 1 and len(job.losses) == 2
    assert (scales_in(iteration(tmp_path, 4))[f"fp8_scale.{UP}"] > 1).all()


@pytest.mark.slow
def test_a_fallback_keeps_nothing_of_the_damaged_checkpoint(tmp_path):
    """The last stage loads its scales whole, and only the first stage meets the damage."""
    pipeline, folder = "--pipeline-model-parallel-size 2 --iterations-to-skip 3", tmp_path / "run"
    train(folder, pipeline, "--exit-interval 1", ranks=2)
    train(folder, pipeline, FP8, "--load", folder, "--exit-interval 2", ranks=2)
    flip_byte(iteration(folder, 2) / "rank_00000.safetensors", -1)
    flags = "--iterations-to-skip 2 --exit-interval 2"
    job = train(tmp_path / "next", pipeline, FP8, "--load", folder, flags, ranks=2)
    assert "is damaged" in job.output and NO_SCALES in job.output
    assert scales_in(iteration(tmp_path / "next", 2))[f"fp8_scale.{UP}"].tolist() == [1, 1, 1]


def write_sample_data():
    write_documents("tokens", (np.arange(900) * 7 % 41).reshape(9, 1, 100).tolist())


def test_the_sample_resumes_with_the_losses_of_the_run_that_saved_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample_data()
    job = launch(SAMPLE_JOB, "--load", SAMPLE, main=WITH_TE)
    assert job.losses == pytest.approx(SAMPLE_LOSSES, rel=1e-5)


def test_the_sample_can_be_exported(tmp_path):
    assert cli.main(["convert", "--load", str(SAMPLE), "--save", str(tmp_path)]) == 0
    assert not any("fp8" in name for name in load_file(tmp_path / "model.safetensors"))


if __name__ == "__main__":
    write_sample_data()
    print(launch(SAMPLE_JOB, "--save-interval 3 --save", SAMPLE.name, main=WITH_TE).losses[3:])
    shutil.rmtree(iteration(Path(SAMPLE.name), 6))
    Path(SAMPLE.name, "latest_checkpointed_iteration.txt").write_text("3")
