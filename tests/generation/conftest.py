import pytest

from tests.generation.support import REPLY, write_scripted_model


@pytest.fixture(scope="session")
def scripted(chat_model, tmp_path_factory):
    """Answers the newline that ends a ChatML prompt with `REPLY`, and repeats `~` for ever."""
    scripts = [f"\n{REPLY}<|im_end|>", "~~"]
    return write_scripted_model(chat_model, tmp_path_factory.mktemp("scripted"), scripts)
