"""The manual's list of flags is made from the table.

After changing the table, rewrite it with `python -m tests.arguments.test_manual`.
"""

from megatron_lite.arguments.compat import IGNORED_FLAG_GROUPS, REFUSED
from megatron_lite.arguments.table import GROUPS
from megatron_lite.config import RecipeConfig
from tests.support import ROOT

PAGE = ROOT / "docs" / "megatron.md"
MARKER = "<!-- The rest of this page is written by `python -m tests.arguments.test_manual`. -->\n"


def current_page():
    lines = ["", "## Implemented flags", "", "† marks a flag that Megatron-LM does not have."]
    for title, flags in GROUPS.items():
        lines += ["", f"### {title}", "", "| Flag | Meaning |", "|---|---|", *map(row, flags)]
    lines += ["", "## Hints: accepted and ignored", "", "| Area | Flags |", "|---|---|"]
    lines += [
        f"| {area} | {code(f.name for f in flags)} |" for area, flags in IGNORED_FLAG_GROUPS.items()
    ]
    lines += ["", "## Refused flags", "", "| Flags | Why, or what to use |", "|---|---|"]
    lines += [f"| {code(names.split())} | {reason} |" for reason, names in REFUSED.items()]
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    return prose + MARKER + "\n".join(lines) + "\n"


def row(flag):
    value = ""
    if flag.value_type:
        value = " " + flag.value_type.metavar.replace(
            ",", ", " if "{" in flag.value_type.metavar else ","
        )
        value += "..." if flag.nargs else ""
    value = value.replace("|", r"\|")  # even in code, a bare one ends the cell
    names = code(name + value for name in flag.spellings)
    only = f"; {flag.only.title} only" if flag.only is not RecipeConfig else ""
    return f"| {names}{' †' * flag.ours} | {flag.description}{only} |"


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def test_the_manual_lists_the_flags_as_they_are():
    assert PAGE.read_text(encoding="utf-8") == current_page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
