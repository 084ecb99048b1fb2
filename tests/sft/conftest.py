import pytest

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from tests.sft.chats import Oracle, build_model
from tests.sft.jobs import Jobs


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat-model")
    build_model(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(chat_model):
    return load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(chat_model)))


@pytest.fixture(scope="session")
def oracle(chat_model):
    return Oracle(chat_model)


@pytest.fixture
def jobs(chat_model, tmp_path):
    return Jobs(chat_model, tmp_path)
