"""Formats a comparison's checks as a text table, and as JUnit XML for CI."""

from collections.abc import Sequence
from xml.etree import ElementTree

from megatron_lite.analysis.check import Check, Outcome, exit_code

_HEADINGS = ("check", "result", "baseline", "candidate", "change", "allowed", "")
_RESULT_BY_EXIT_CODE = ("PASS", "REGRESSION", "NOTHING TO COMPARE")
_JUNIT_TAGS = {Outcome.FAIL: "failure", Outcome.NO_DATA: "error", Outcome.SKIP: "skipped"}


def format_table(checks: Sequence[Check]) -> str:
    rows = [_HEADINGS, *map(_cells, checks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", _RESULT_BY_EXIT_CODE[exit_code(checks)]])


def format_junit(checks: Sequence[Check], candidate: str) -> str:
    if exit_code(checks) == 2 and all(check.outcome is not Outcome.NO_DATA for check in checks):
        checks = [*checks, Check("inputs", Outcome.NO_DATA, "nothing to compare")]
    tags = [_JUNIT_TAGS.get(check.outcome) for check in checks]
    run_name = _printable(candidate)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="compare_runs",
        tests=str(len(checks)),
        failures=str(tags.count("failure")),
        errors=str(tags.count("error")),
        skipped=str(tags.count("skipped")),
    )
    for check, tag in zip(checks, tags, strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname=run_name, name=check.name)
        figures = zip(_HEADINGS[2:-1], _cells(check)[2:-1], strict=True)
        message = _printable("; ".join([check.detail, *(f"{k} {v}" for k, v in figures if v)]))
        if tag:
            ElementTree.SubElement(case, tag, message=message)
        else:
            ElementTree.SubElement(case, "system-out").text = message
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def format_junit_error(message: str, candidate: str) -> str:
    return format_junit([Check("inputs", Outcome.NO_DATA, message)], candidate)


def _cells(check: Check) -> tuple[str, ...]:
    baseline = candidate = change = allowed = ""
    if check.baseline is not None and check.candidate is not None:
        baseline, candidate = f"{check.baseline:.7g}", f"{check.candidate:.7g}"
        if check.limit is not None and check.baseline:
            change = f"{100 * (check.candidate / check.baseline - 1):+.3g}%"
    if check.limit is not None:
        allowed = f"{100 * check.limit:.3g}%"
    return check.name, check.outcome.value, baseline, candidate, change, allowed, check.detail


def _printable(text: str) -> str:
    """Replace control characters, which a file name may contain and XML cannot represent."""
    return "".join(c if c.isprintable() else "?" for c in text)
