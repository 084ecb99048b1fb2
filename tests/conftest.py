import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from megatron_lite.commands import local_ranks

# Or every rank of every job with a Hugging Face tokenizer would spend seconds importing this.
local_ranks.PRELOADED.append("transformers.models.auto.tokenization_auto")

# The tests run in several processes, and ranks in more; threads would only fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With no GPU, Triton's kernels run in its interpreter. It reads this when it is first imported.
if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_dir():
    """The folder of real text, chats and Megatron's model weights, which are not committed."""
    folder = os.environ.get("MEGATRON_LITE_REFERENCE_DIR")
    if not folder:
        pytest.skip("MEGATRON_LITE_REFERENCE_DIR is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny Hugging Face model with a chat template."""
    from tests.data.sft.chats import build_model

    folder = tmp_path_factory.mktemp("chat-model")
    build_model(folder)
    return folder


@pytest.fixture(scope="session")
def sparse_chat_model(chat_model, tmp_path_factory):
    from tests.data.sft.chats import build_sparse_model

    return build_sparse_model(chat_model, tmp_path_factory.mktemp("sparse") / "model")


@pytest.fixture(scope="session")
def oracle(chat_model):
    from tests.data.sft.chats import Oracle

    return Oracle(chat_model)


@pytest.fixture
def jobs(chat_model, tmp_path):
    from tests.recipes.sft_jobs import Jobs

    return Jobs(chat_model, tmp_path)
