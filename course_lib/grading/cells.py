"""Running a learner's cells so that only what an answer needs can cost marks."""

import ast
import builtins
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from course_lib.errors import summarised

# They run Python that an answer may need. Any other, such as %pip or %matplotlib, does nothing.
MAGICS_THAT_RUN = ("time", "capture", "run", "cd", "env", "set_env", "writefile")
_NOTE = "_course_note_failure"


class GradingShell(InteractiveShell):
    """It starts no shell line, and a statement that fails does not stop the rest of its cell."""

    _is_whole_cell = False

    def run_answer_cell(self, cell: str) -> str:
        """The first failure, or "" if there was none."""
        failures: list[BaseException | None] = []
        setattr(builtins, _NOTE, lambda: failures.append(sys.exception()))
        self._is_whole_cell = True
        ran = self.run_cell(cell)
        errors = (*failures, ran.error_before_exec, ran.error_in_exec)
        return next((summarised(error) for error in errors if error is not None), "")

    def transform_ast(self, node: Any) -> Any:
        if self._is_whole_cell:  # and not the code that a magic runs for it
            self._is_whole_cell = False
            node.body = [_guarded(single) for whole in node.body for single in _split(whole)]
        return super().transform_ast(node)  # type: ignore[no-untyped-call]

    def system(self, cmd: str) -> None:
        pass

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> list[str]:
        return []

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in MAGICS_THAT_RUN:
            return super().run_line_magic(magic_name, line, _stack_depth + 1)
        return None

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in ("time", "capture"):
            return self.run_cell(cell).raise_error()
        if magic_name in MAGICS_THAT_RUN:
            return super().run_cell_magic(magic_name, line, cell)  # type: ignore[no-untyped-call]
        return None


def _split(statement: ast.stmt) -> list[ast.stmt]:
    """`import a, b` as two statements, so that b is imported even if a cannot be."""
    if isinstance(statement, ast.Import):
        return [ast.copy_location(ast.Import([name]), statement) for name in statement.names]
    return [statement]


def _guarded(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
        return statement
    note = ast.Expr(ast.Call(ast.Name(_NOTE, ast.Load()), [], []))
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, [note])
    guarded = ast.copy_location(ast.Try([statement], [handler], [], []), statement)
    return ast.fix_missing_locations(guarded)
