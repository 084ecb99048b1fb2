import pytest

from tests.extensions.support import Runs


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)
