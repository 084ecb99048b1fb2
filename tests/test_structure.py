"""Rules for the test suite itself."""

import ast

import pytest

from tests.support import ROOT


def imported_test_files(source):
    """The `test_*` modules that `source` imports, at any depth and in any spelling."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return [part for name in names for part in name.split(".") if part.startswith("test_")]


@pytest.mark.parametrize(
    "source",
    [
        "import tests.model.test_gpt",
        "from tests.model.test_gpt import MODELS",
        "from tests.model import test_gpt as gpt",
        "def f():\n    from .test_gpt import MODELS",
        "from . import test_gpt",
    ],
)
def test_every_spelling_of_an_import_is_seen(source):
    assert imported_test_files(source) == ["test_gpt"]


def test_no_file_imports_a_test_file():
    """Shared code belongs in a helper module, such as `tests/support.py`."""
    files = [path for folder in ("tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert ROOT / "tests" / "support.py" in files
    imports = {path: imported_test_files(path.read_text(encoding="utf-8")) for path in files}
    assert {path: names for path, names in imports.items() if names} == {}
