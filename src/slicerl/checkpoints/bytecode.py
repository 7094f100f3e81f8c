"""Reads a function's bytecode: what it computes, which names it uses, and what it writes to.

Bytecode is read rather than source, since a function from a notebook or a pickle has no file.
"""

import bisect
import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Literal, NamedTuple

# These come and go with the layout of the source, and with what else its file holds.
_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}

type Scope = Literal["global", "cell", "local", "member"]

_SCOPES: dict[str, Scope] = {
    "GLOBAL": "global",
    "DEREF": "cell",
    "FAST": "local",
    "FAST_CHECK": "local",
    "ATTR": "member",
}


class Variable(NamedTuple):
    """A name in a scope. A member is an object's attribute, or a mapping's constant key."""

    scope: Scope
    name: str


def operations(code: CodeType) -> list[object]:
    """Returns what the code does, without its lines, its docstring and the names of its locals."""
    instructions = _instructions(code)
    offsets = [instruction.offset for instruction in instructions]

    def place(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    found: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            argument = place(argument)
        elif instruction.opcode in dis.haslocal:
            argument = instruction.arg
        elif instruction.opname == "FORMAT_VALUE":
            argument = instruction.argrepr
        found.append((instruction.opname, argument))
    for handler in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        found.append((place(handler.start), place(handler.end), place(handler.target)))
    return found


def arguments_of(operation: str, code: CodeType) -> set[str]:
    """Returns the names that an operation such as LOAD_GLOBAL takes, in inner functions too."""
    instructions = (one for inner in _with_inner(code) for one in dis.get_instructions(inner))
    return {one.argval for one in instructions if one.opname == operation}


def writes(code: CodeType) -> Iterator[tuple[Variable, bool]]:
    """Yields each variable that the code writes to, and whether it only changes it in place."""
    for inner in _with_inner(code):
        for path, is_in_place in _written_paths(inner):
            # A member of any other local may belong to an object that the call itself made.
            if len(path) == 1 or path[0].scope != "local" or path[0].name in ("self", "cls"):
                yield path[-1], is_in_place


def _written_paths(code: CodeType) -> Iterator[tuple[list[Variable], bool]]:
    """All parts of `self.cache[key]` start at one place in the source, which ties them together."""
    paths: dict[object, list[Variable]] = {}
    keys: dict[object, str] = {}
    aliases: dict[str, list[Variable]] = {}
    for previous, instruction in pairwise(_instructions(code)):
        action, _, kind = instruction.opname.partition("_")
        start, end = _span(instruction)
        path = paths.get(start, [])
        name = instruction.argval
        scope = _SCOPES.get(kind)
        if action == "LOAD" and kind == "CONST" and isinstance(name, str):
            keys[end[0], end[1] + 1] = name  # Where a subscript with this key would end.
        elif action == "LOAD" and scope == "member":
            if path and name in _CHANGING_METHODS:
                yield path, True
            paths[start] = [*path, Variable(scope, name)]
        elif action == "LOAD" and scope:
            paths[start] = aliases.get(name, [Variable(scope, name)])
        elif action == "STORE" and scope == "local":
            if previous.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
                aliases[name] = paths.get(_span(previous)[0], [])
        elif action == "STORE" and scope:
            yield [*(path if scope == "member" else ()), Variable(scope, name)], False
        elif action in ("STORE", "DELETE") and kind == "SUBSCR" and path:
            yield ([*path, Variable("member", keys[end])], False) if end in keys else (path, True)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (part or 0 for part in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    found: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if (instruction.opname, instruction.argval) == ("STORE_NAME", "__doc__"):
            found.pop()  # The docstring of a class or a module.
        elif instruction.opname not in _PADDING:
            found.append(instruction)
    return found


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
