"""The sbatch scripts themselves, scaled down, on a real SLURM of two nodes on loopback."""

import socket

import pytest

from megatron_lite.supervision.processes import process_identity
from tests.data.sft.chats import build_model, conversations, write_rows
from tests.integration.slurm import local_slurm
from tests.support import GOLDEN

pytestmark = pytest.mark.slow

SMALL = """
    --seq-length 32 --global-batch-size 4 --log-interval 1 --distributed-backend gloo
    --tensor-model-parallel-size 2 --eval-iters 0
"""
SMALL_LLAMA = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4
    --num-query-groups 2 --pipeline-model-parallel-size 2 --train-iters 6 --lr-warmup-iters 2
    --tokenizer-type NullTokenizer --vocab-size 1000 --padded-vocab-size 1024
"""
WARNED = "--hooks tests.integration.faults:AwaitWarning"


@pytest.fixture
def slurm():
    with local_slurm() as slurm:
        yield slurm


def test_warned_jobs_requeue_and_resume_and_failing_ones_give_up(slurm, tmp_path):
    """All in one test, since most of the time is spent waiting, which the jobs can do together."""
    model, chats = tmp_path / "model", write_rows(tmp_path / "chats.jsonl", conversations(12))
    build_model(model)

    def pretrain(name, *flags, tasks=2, **environ):
        options = f"--ntasks-per-node {tasks} --gpus-per-node 1"
        script = "examples/llama3_70b.sbatch", SMALL, SMALL_LLAMA, *flags
        data = GOLDEN / "data" / "a_u16"
        return slurm.submit(tmp_path / name, options, *script, DATA=data, **environ)

    def finetune(name, *flags):
        script = "examples/sft.sbatch", SMALL, "--seq-length 128", *flags
        return slurm.submit(tmp_path / name, "--gpus-per-node 1", *script, MODEL=model, DATA=chats)

    warned = [pretrain("srun", WARNED), finetune("torchrun", WARNED)]
    for job in warned:
        slurm.warn(job)
    failing = pretrain("failing", "--pipeline-model-parallel-size 3", tasks=1, MAX_RETRIES=1)
    unbroken = [pretrain("srun-unbroken"), finetune("torchrun-unbroken")]
    freezing = "--pipeline-model-parallel-size 1 --hooks tests.integration.faults:Freeze"
    frozen = pretrain("frozen", freezing, "--hang-timeout-seconds 20", tasks=1, MAX_RETRIES=0)

    for job, whole in zip(warned, unbroken, strict=True):
        assert slurm.outcome(whole) == ("COMPLETED", 0), whole.log
        assert slurm.outcome(job) == ("COMPLETED", 1), job.log
        assert job.log.count("[exiting program after receiving SIGUSR1.]") == 1
        assert job.field("summary", "status") == ["stopped", "finished"]
        assert job.field("train", "iteration") == [1, 2, 3, 4, 5, 6]
        assert job.field("train", "loss") == whole.field("train", "loss")

    assert slurm.outcome(failing) == ("FAILED", 1), failing.log
    assert sum(line.startswith("error: ") for line in failing.log.splitlines()) == 2
    assert "has failed 2 times in a row" in failing.log

    assert slurm.outcome(frozen) == ("FAILED", 0), frozen.log
    assert f"error: rank 1 on {socket.gethostname()} at iteration 3 (training)" in frozen.log
    process = (frozen.folder / "frozen").read_text()
    assert process_identity(int(process.split()[0])) != process
