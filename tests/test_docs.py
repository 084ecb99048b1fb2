"""The manual: its links lead somewhere, its flags exist, and each page opens with a command."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w*-])--[a-z][a-z0-9-]*[a-z0-9](?![\w*-])")
NUMBER = re.compile(r" *\d(?:[\d,.]*\d)?(?:[eE][+-]\d+)?")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Flags of torchrun, pip, SLURM, lm-eval and llama.cpp, and a misspelling that is shown on purpose.
FOREIGN_FLAGS = {
    *("--standalone", "--exclude-editable", "--no-deps", "--signal", "--gpus-per-node"),
    *("--wait", "--partition", "--account", "--model", "--tasks", "--outfile", "--hiden-size"),
}
# The other pages' first commands need a GPU, or are run by the tests of their own subject.
RUNNABLE = [
    *("checkpoint-format", "checkpoints", "clusters", "divergence", "dpo", "evaluation"),
    *("extending", "generation", "lora", "megatron", "model-options", "models", "moe"),
    *("optimizers", "parallelism", "sft"),
]


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(text):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(text):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", text))
    found = re.findall(r'(?:\]\(|src=")([^)"]+)', prose)
    return [link for link in found if not link.startswith("https://")]


def is_broken(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return not target.exists() or bool(anchor and anchor not in anchors(text_of(target)))


def opens_with_a_command(text):
    """Between the title and the first code block there are at most three lines, and no table."""
    if not (block := FENCE.search(text)):
        return False
    _, *before = filter(None, text[: block.start()].splitlines())
    is_command = block[1] in ("bash", "sh", "console", "python")
    return is_command and len(before) <= 3 and not any(line[0] in "#|" for line in before)


def is_printed(shown, output):
    """Whether a line of the manual is in the output. `...` is anything; numbers may differ."""
    parts = (part.strip() for part in NUMBER.sub("#", shown).split("..."))
    return bool(re.search(".*".join(map(re.escape, parts)), NUMBER.sub("#", output)))


@cache
def known_flags():
    """Those in the source, and in the tables that `test_manual` holds equal to it."""
    sources = [
        path
        for folder in ("megatron_lite", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".sh", ".sbatch")
    ]
    tables = text_of(ROOT / "docs" / "megatron.md").partition("## Implemented flags")[2]
    return {*FLAG.findall("\n".join([tables, *map(text_of, sources)])), *FOREIGN_FLAGS}


def test_the_checks_can_fail(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n## The `--dry-run` flag\n\n```bash\n# comment\n```\n")
    assert links("[a](#b), `[c](d)` and [e](https://f)") == ["#b"]
    assert not is_broken("#the---dry-run-flag", page)
    assert is_broken("#comment", page)
    assert is_broken("other.md", page)
    assert opens_with_a_command("# Title\n\nRun this:\n\n```bash\nls\n```\n")
    assert not opens_with_a_command(text_of(page))
    assert not opens_with_a_command("# Title\n\n```text\nls\n```\n")
    assert is_printed("step  9 ... loss: 1.5E+00", "step 10 | lr: 3 | loss: 2.25E-01 |")
    assert not is_printed("step 9 ... loss: 1.5", "step 10 | lr: 3\nloss: 2.25")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(text_of(page)) if is_broken(link, page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_exist(page):
    assert set(FLAG.findall(text_of(page))) - known_flags() == set()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_a_page_opens_with_a_command(page):
    assert opens_with_a_command(text_of(page))


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in links(text_of(ROOT / "README.md"))}
    assert {f"docs/{page.name}" for page in MANUAL} - linked == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_first_command_prints_what_the_page_shows(name, chat_model, tmp_path):
    """A tiny model stands in for the one from the Hub."""
    text = text_of(ROOT / "docs" / f"{name}.md").replace(CHAT_MODEL, "model")
    (_, command), (language, shown), *_ = FENCE.findall(text)
    assert language == "text"
    for path in (*ROOT.glob("*.py"), ROOT / "tools", ROOT / "examples"):
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "model").symlink_to(chat_model)
    for file, page in {"chats.jsonl": "sft.md", "pairs.jsonl": "dpo.md"}.items():
        blocks = FENCE.findall(text_of(ROOT / "docs" / page))
        (tmp_path / file).write_text(next(row for kind, row in blocks if kind == "json") * 20)
    environ = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    job = subprocess.run(
        ["bash", "-ec", command],
        cwd=tmp_path,
        env=environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=600,
    )
    assert job.returncode == 0, job.stdout
    # A random model writes other text, so only generation's last line is compared.
    lines = shown.splitlines()[-1:] if name == "generation" else shown.splitlines()
    assert [line for line in lines if not is_printed(line, job.stdout)] == [], job.stdout
