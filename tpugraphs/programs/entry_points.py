"""Tells from a file's text that a function runs a job and builds nothing, before it can do so."""

import ast
from collections.abc import Iterator
from pathlib import Path

from tpugraphs.base.errors import InputError

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def refuse_entry_point(path: Path, name: str) -> None:
    """Raises an `InputError` if calling a function would start a script's work.

    That is so if it returns nothing, or if it is what the file runs as a script and cannot be
    returning a function with its arguments.
    """
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError, OSError):
        return  # Importing the file will say what is wrong with it.
    functions = [it for it in statements if isinstance(it, _Function) and it.name == name]
    if not functions:
        return
    returned = list(_returned_values(functions[-1]))
    may_build = name != "main" and any(isinstance(value, ast.Tuple) for value in returned)
    is_run = any(_runs(statement, name) for statement in statements)
    always_raises = isinstance(functions[-1].body[-1], ast.Raise)
    if (not returned and not always_raises) or (is_run and not may_build):
        raise InputError(
            f"{name} must return (function, args), but it looks like the script's own work, so it "
            f"was not called. To estimate the script's step, give {path.name} alone as the target. "
            f"To measure {name} itself, name a tuple of its arguments with --args."
        )


def _returned_values(node: ast.AST) -> Iterator[ast.expr]:
    """Yields what a function returns, without what the functions inside it do."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, _Function | ast.ClassDef):
            yield from _returned_values(child)


def _runs(statement: ast.stmt, name: str) -> bool:
    """Says whether a statement is a block for `__main__` that calls or hands over the function."""
    if not isinstance(statement, ast.If) or "__main__" not in ast.unparse(statement.test):
        return False
    calls = [line.value for line in statement.body if isinstance(line, ast.Expr)]
    words = [node for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)]
    if name == "main":
        return any(word.id == name for word in words)
    return any(isinstance(call, ast.Call) and ast.unparse(call.func) == name for call in calls)
