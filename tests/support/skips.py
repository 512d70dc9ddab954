"""A skipped test proves nothing: say what was skipped and why, and in CI refuse to skip."""

import os
from collections import defaultdict

import pytest


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longrepr[2].removeprefix("Skipped: ")


def _refuse_in_ci(report):
    in_ci = os.environ.get("CI", "").lower() in ("true", "1")
    if in_ci and report.skipped and not hasattr(report, "wasxfail"):
        report.longrepr = f"In CI a skip is a failure. {_reason(report)}"
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_in_ci((yield))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    files = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        files[_reason(report)].append(report.nodeid.partition("::")[0])
    if files:
        terminalreporter.section("what was not tested", yellow=True)
    for reason, paths in files.items():
        terminalreporter.line(f"{len(paths)} skipped in {', '.join(sorted(set(paths)))}")
        terminalreporter.line(f"    {reason}")
