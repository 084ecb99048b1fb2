import pytest

from tests.checkpoint.models import FAMILIES, save_random_model
from tests.checkpoint.support import DROPOUT, copied, train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A whole run on two ranks with dropout: its folder (iterations 2, 4 and 6), and its job."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    return folder, train(folder, DROPOUT, "--use-distributed-optimizer", ranks=2)


@pytest.fixture
def folder(unbroken, tmp_path):
    """A copy of that folder, to damage or go on with."""
    return copied(unbroken[0], tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with a small random transformers model of each family."""
    root = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        save_random_model(family, root / family)
    return root
