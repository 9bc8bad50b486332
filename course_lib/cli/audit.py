"""`course audit`"""

import contextlib
import math
import shutil
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from course_lib.audit import Audit
from course_lib.audit.comparison import distinct, side_by_side
from course_lib.cli.audit_plan import plan
from course_lib.cli.output import print_json, print_table, printable
from course_lib.errors import InputError
from course_lib.files import require_new, write_whole
from course_lib.worlds import write_table

WIDEST = 100  # characters in a line of a report
HEADINGS_WIDTH, COLUMN_WIDTH = 20, 20
FITS_AT_EACH_END = 5  # a row for each of many prompts would push the verdict off the screen


def run(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # a loss may print, and JSON must stand alone
        audits = plan(arguments)
    reports: dict[str, Audit] = {}
    for label, audit in zip(distinct(each.label for each in audits), audits, strict=True):
        if len(audits) > 1 and not arguments.json:
            print(printable(f"── {label} ({len(reports) + 1} of {len(audits)})"), flush=True)
        with contextlib.redirect_stdout(sys.stderr):
            reports[label] = report = audit.run()
        if not arguments.json:
            print(printable(report.wrapped(_width())), end="\n\n", flush=True)

    if arguments.json and len(reports) > 1:
        each = [{"label": label, **_as_json(report)} for label, report in reports.items()]
        print_json({"task": arguments.task, "audits": each})
    elif arguments.json:
        print_json({"task": arguments.task, **_as_json(report)})
    elif len(reports) > 1:
        _print_comparison(reports)
    elif report.beta:
        _print_fits(report)

    if arguments.save:
        write_table(arguments.save, report.world, report.policy)
    if arguments.figure:
        # Imported late, since the views load Jupyter.
        from course_lib.views.audit_report import audit_page, comparison_page

        page = comparison_page(reports) if len(reports) > 1 else audit_page(report)
        require_new([arguments.figure])  # again, since an audit takes a while
        write_whole(arguments.figure, page)
    return 0


def _check_outputs(arguments: Namespace) -> None:
    figure, table = arguments.figure, arguments.save
    if figure and figure.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{figure}: the figure is a web page, so end it in .html.")
    if table and table.suffix.lower() != ".csv":
        raise InputError(f"{table}: the end point is saved as a task table, so end it in .csv.")
    if table and len(arguments.sources) > 1:
        raise InputError("--save writes one end point, so give one loss or config with it.")
    require_new(path for path in (figure, table) if path)


def _width() -> int:
    return max(HEADINGS_WIDTH + COLUMN_WIDTH, min(WIDEST, shutil.get_terminal_size().columns))


def _print_fits(report: Audit) -> None:
    title, few = "The β that fits best:", FITS_AT_EACH_END
    fits = [fit for fit in report.effective_beta_by_prompt.items() if not math.isnan(fit[1])]
    if len(fits) > 2 * few:
        title = (
            f"The β that fits best, for the lowest {few} and the highest {few} of {len(fits):,} "
            "prompts. --json has them all."
        )
        fits.sort(key=lambda fit: fit[1])
        del fits[few:-few]
    if not math.isnan(report.effective_beta):
        fits.append(("all", report.effective_beta))
    if fits:
        print_table(title, ["prompt", "β"], fits)


def _print_comparison(reports: Mapping[str, Audit]) -> None:
    """In as many tables as the terminal's width calls for."""
    rows, labels = side_by_side(list(reports.values())), list(reports)
    at_once = (_width() - HEADINGS_WIDTH) // COLUMN_WIDTH
    for first in range(0, len(labels), at_once):
        some = slice(first, first + at_once)
        cells = [[heading, *row[some]] for heading, row in rows.items()]
        print_table(
            "Continued:" if first else "Side by side:", ["", *labels[some]], cells, _width()
        )


def _as_json(report: Audit) -> dict[str, Any]:
    settings = ("loss", "beta", "group")
    verdict = ("verdict", "summary", "collapses", "effective_beta", "effective_beta_by_prompt")
    return {
        **{name: getattr(report, name) for name in settings + verdict},
        **asdict(report.end),
        "error": report.error,
        "checks": {name: asdict(check) for name, check in report.checks.items()},
        "causes": [asdict(cause) | {"fix": cause.fix} for cause in report.causes],
        "regime": asdict(report.regime) | {"description": str(report.regime)},
        "method": report.method,
        "notes": report.notes,
        "run": _part(report.run),
        "config": _part(report.config),
        **(_part(report.without_kl) or {}),
    }


def _part(part: Any) -> dict[str, Any] | None:
    return None if part is None else asdict(part)
