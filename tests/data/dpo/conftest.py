from tests.data.sft.conftest import tokenizer  # noqa: F401
