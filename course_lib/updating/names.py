"""The names that a cell defines and uses, even if it is half written."""

import contextlib
import re
import symtable
import warnings

from course_lib.updating.notebook import Cell, source


def functions(cell: Cell) -> set[str]:
    return set(re.findall(r"^(?:def|class) +(\w+)", _code(cell), re.MULTILINE))


def defined(cell: Cell) -> set[str]:
    python = re.sub(r"^( *)[%!].*", r"\1pass", _code(cell), flags=re.MULTILINE)  # IPython's lines
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        symbols = symtable.symtable(python, "cell", "exec").get_symbols()
        return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    return functions(cell)


def mentioned(cell: Cell) -> set[str]:
    return set(re.findall(r"\w+", _code(cell)))


def _code(cell: Cell) -> str:
    return source(cell) if cell["cell_type"] == "code" else ""
