import pytest

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import load_tokenizer
from tests.data.sft.chats import encoder_for


@pytest.fixture(scope="session")
def tokenizer(chat_model):
    return load_tokenizer(TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(chat_model)))


@pytest.fixture(scope="session")
def chatml(tokenizer):
    return encoder_for(tokenizer)
