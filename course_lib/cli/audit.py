"""`course audit`"""

import contextlib
import sys
from argparse import Namespace
from dataclasses import asdict

from course_lib.audit import Audit, audit_loss
from course_lib.cli.output import print_json, print_table, printable
from course_lib.data import load_function
from course_lib.errors import InputError
from course_lib.files import require_new, write_whole
from course_lib.worlds.tasks import load_task


def run(arguments: Namespace) -> int:
    if arguments.figure:
        if arguments.figure.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{arguments.figure}: the figure is a web page, so end it in .html.")
        require_new([arguments.figure])
    with contextlib.redirect_stdout(sys.stderr):  # a loss may print, and JSON must stand alone
        loss, world = load_function(arguments.loss), load_task(arguments.task)
        settings = {name: getattr(arguments, name) for name in ("beta", "group", "effort", "seed")}
        try:
            report = audit_loss(loss, world, progress=sys.stderr.isatty(), **settings)
        except InputError as error:
            raise InputError(f"{arguments.loss}: {error}") from None
    if arguments.figure:
        # Imported late, since the views load Jupyter.
        from course_lib.views.audit_report import audit_page

        write_whole(arguments.figure, audit_page(report))
    if arguments.json:
        print_json({"task": arguments.task, **_as_json(report)})
    else:
        print(printable(str(report)), end="\n\n")
        print_table(
            "The β that fits best:",
            ["prompt", "β"],
            [*report.effective_beta_by_prompt.items(), ("all", report.effective_beta)],
        )
    return 0


def _as_json(report: Audit) -> dict[str, object]:
    settings = ("loss", "beta", "group")
    verdict = ("verdict", "summary", "collapses", "effective_beta", "effective_beta_by_prompt")
    return {
        **{name: getattr(report, name) for name in settings + verdict},
        **asdict(report.end),
        "error": report.error,
        "checks": {name: asdict(check) for name, check in report.checks.items()},
        "causes": [asdict(cause) | {"fix": cause.fix} for cause in report.causes],
    }
