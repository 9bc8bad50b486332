"""Which of a notebook's names one cell defines and another relies on."""

import ast
import symtable
from collections import defaultdict


def _top_level(node):
    """The names that a statement reads and binds as it runs, in that order."""
    if isinstance(node, ast.Assign):
        yield from _top_level(node.value)
        for target in node.targets:
            yield from _top_level(target)
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield "binds", node.name
        yield from (("defers", name) for name in _globals_of(node))
    elif isinstance(
        node, ast.Lambda | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp
    ):
        yield from (("reads", name) for name in _globals_of(node))
    elif isinstance(node, ast.alias):
        yield "binds", node.asname or node.name
    elif isinstance(node, ast.Name):
        yield "reads" if isinstance(node.ctx, ast.Load) else "binds", node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _top_level(child)


def _globals_of(node):
    # Inside a function, a comprehension's own variables are local on every version of Python.
    body = "".join(f"    {line}\n" for line in ast.unparse(node).splitlines())
    tables = symtable.symtable(f"def _():\n{body}", "", "exec").get_children()
    while tables:
        table = tables.pop()
        tables += table.get_children()
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())


def clashes(sources):
    """Names that outlive their cell and that several cells bind, so that a rerun sees another's."""
    binders, shared = defaultdict(set), set()
    for place, source in enumerate(sources):
        for use, name in _top_level(ast.parse(source)):
            if use == "binds":
                binders[name].add(place)
            elif use == "defers" or place not in binders[name]:
                shared.add(name)
    return {name: sorted(binders[name]) for name in shared if len(binders[name]) > 1}
