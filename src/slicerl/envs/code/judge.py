"""Runs a reply's code against its tests, inside a sandbox. Exit status 0 means that they passed.

The code and the tests never share a process. This one runs the tests and gives the verdict. The
code runs in a child that was forked before the tests were read, and that may not look into its
parent. So all that the code can do is to answer the tests' calls, or to die, which fails them.

Between the two, plain data is copied, and any other object is passed as a `Remote`. A `Remote`
never equals plain data, so an object that claims to equal everything gains nothing.

It is run as a script, perhaps by an image's Python, so it imports only the standard library.
"""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import ctypes
import importlib
import io
import json
import operator
import os
import signal
import sys
import types
from typing import Any, Callable, NoReturn  # noqa: UP035 (an image's Python may be older)

MISSING_MODULE_STATUS = 3
"""The exit status if the tests import what is not installed. No reply can cause it."""
_PR_SET_DUMPABLE = 4
_BUILTIN_CLASSES = {
    name: value
    for name, value in vars(builtins).items()
    if isinstance(value, type)
    and issubclass(value, (Exception, int, float, complex, str, bytes, list, tuple, set, dict))
}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MAPPINGS = (collections.OrderedDict, collections.Counter, dict)
_BY_TEXT = {
    "Decimal": ("decimal", "Decimal"),
    "Fraction": ("fractions", "Fraction"),
    "complex": ("builtins", "complex"),
}
_DATES = ("datetime", "date", "time")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or")
_UNARY = ("neg", "abs", "invert")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, keywords: function(*args, **keywords),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, *failure: manager.__exit__(*failure),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem")},
    **{name: getattr(operator, f"__{name}__") for name in (*_COMPARISONS, *_ARITHMETIC, *_UNARY)},
    **{one.__name__: one for one in (getattr, setattr, len, iter, next, hash, repr)},
    **{one.__name__: one for one in (str, bool, int, float)},
}


class Remote:
    """Stands for an object of the other process. `x in remote` goes by iterating over it."""

    def __init__(self, peer: Peer) -> None:
        vars(self)["_slicerl_peer"] = peer

    def __call__(self, *args: object, **keywords: object) -> object:
        return self._slicerl_peer.ask("call", self, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)  # Libraries look for such names to hand over control.
        return self._slicerl_peer.ask("getattr", self, name)


def _method(operation: str, is_reflected: bool = False) -> Callable[..., object]:
    def method(self: Remote, *others: object) -> object:
        is_with_data = not all(isinstance(other, Remote) for other in others)
        if is_with_data and operation in (*_COMPARISONS, "instancecheck"):
            return False if operation == "instancecheck" else NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = self._slicerl_peer.ask(operation, *operands)
        # Or `abs(result - 1.5) < 1e-9` could be met by an object whose difference is always 0.
        if is_with_data and operation in _ARITHMETIC and not isinstance(result, Remote):
            return NotImplemented
        if operation in _UNARY and not isinstance(result, Remote):
            raise TypeError(f"{operation} of an object of the reply's must be such an object too")
        return None if operation == "exit" else result  # It may not swallow a failed assertion.

    return method


for _name in _OPERATIONS.keys() - {"call", "getattr"}:
    setattr(Remote, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(Remote, f"__r{_name}__", _method(_name, is_reflected=True))


class Peer:
    """One end of the connection between the tests and the code. Each may call the other."""

    def __init__(self, incoming: int, outgoing: int, is_judge: bool) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming), os.fdopen(outgoing, "w")
        self._is_judge = is_judge
        self._own: list[object] = []
        """The objects of ours that the other side holds, by their numbers."""
        self._own_numbers: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self._their_numbers: dict[int, int] = {}
        self._printed = io.StringIO()
        if not is_judge:
            sys.stdout = self._printed

    def ask(self, operation: str, *operands: Any) -> Any:
        """Has the other side carry out one of `_OPERATIONS`."""
        self.send("ask", (operation, operands))
        kind, (value, changed) = self.next_result()
        for old, new in zip(_containers(operation, operands), changed):  # noqa: B905
            if type(old) is type(new) and self._encode(old) != self._encode(new):
                old.clear()
                (old.extend if isinstance(old, list) else old.update)(new)
        if kind == "value":
            return value
        error_class, arguments = value
        if not (isinstance(error_class, type) and issubclass(error_class, Exception)):
            _fail("The reply's code broke the connection to the tests.")
        if issubclass(error_class, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration")  # It would end a loop of the tests' early.
        error = error_class.__new__(error_class)
        error.args = arguments
        raise error

    def next_result(self) -> tuple[str, Any]:
        """Returns the next message that is no request, and serves those that are."""
        while True:
            try:
                kind, body, printed = json.loads(self._incoming.readline())
                body = self._decode(body)
                sys.stdout.write(printed)
            except BaseException:  # Not raised, since the tests might catch it.
                _fail("The reply's code ended before the tests did.")
            if kind != "ask":
                return kind, body
            self._serve(*body)

    def send(self, kind: str, body: object) -> None:
        line = json.dumps([kind, self._encode(body), self._printed.getvalue()])
        self._printed.truncate(self._printed.seek(0))
        try:
            self._outgoing.write(line + "\n")
            self._outgoing.flush()
        except OSError:
            _fail("The reply's code ended before the tests did.")

    def _serve(self, operation: str, operands: Any) -> None:
        try:
            if self._is_judge:
                self._check_request(operation, operands)
            value = _OPERATIONS[operation](*operands)
            self.send("value", (value, _containers(operation, operands)))
        except Exception as error:
            self.send("error", ((type(error), error.args), _containers(operation, operands)))

    def _check_request(self, operation: str, operands: Any) -> None:
        """The code may use what the tests have handed it, and reach nothing else through that."""
        if id(operands[0]) not in self._own_numbers:
            raise TypeError(f"{operation} is not supported here")
        if operation in ("getattr", "setattr"):
            owner, name = operands[:2]
            if type(owner).__module__ != "__main__" or type(name) is not str or name[:1] == "_":
                raise AttributeError(name)

    def _encode(self, value: Any) -> object:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
            return value
        if id(value) in self._their_numbers:
            return ["yours", self._their_numbers[id(value)]]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            data = self._encode(value.tolist())
            return ["array", data, str(value.dtype)] if kind.__name__ == "ndarray" else data
        if isinstance(value, type) and value in _BUILTIN_CLASSES.values():
            return ["builtin", value.__name__]
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(one for one in value.__bases__ if issubclass(one, Exception))
            return ["exception", self._number(value), value.__name__, self._encode(base)]
        data = self._as_data(value)
        if data is None:
            return ["mine", self._number(value)]
        is_subclass = kind.__module__ not in ("builtins", "collections") and data[0] != "text"
        return ["subclass", self._number(value), data] if is_subclass else data

    def _as_data(self, value: Any) -> list[Any] | None:
        name, module = type(value).__name__, type(value).__module__
        if _BY_TEXT.get(name) == (module, name) or (module == "datetime" and name in _DATES):
            return ["text", name, str(value)]
        for kind in _SEQUENCES:
            if isinstance(value, kind):
                return [kind.__name__, [self._encode(item) for item in value]]
        for mapping in _MAPPINGS:
            if isinstance(value, mapping):
                return [mapping.__name__, [self._encode(item) for item in value.items()]]
        if isinstance(value, (range, slice)):
            return [name, [self._encode(end) for end in (value.start, value.stop, value.step)]]
        if isinstance(value, (bytes, bytearray)):
            return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
        if isinstance(value, int):
            return ["int", hex(value)]
        if isinstance(value, (float, str)):
            return ["plain", value]
        return None

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, first, *rest = data
        for kind in (*_SEQUENCES, *_MAPPINGS):
            if tag == kind.__name__:
                items = map(self._decode, first)
                return kind(dict(items) if kind in _MAPPINGS else items)
        if tag in ("mine", "subclass", "exception"):
            if first not in self._theirs or tag == "subclass":
                self._theirs[first] = self._stand_in(tag, first, *rest)
            return self._theirs[first]
        decoders: dict[str, Callable[[], object]] = {
            "yours": lambda: self._own[first],
            "plain": lambda: first,
            "int": lambda: int(first, 16),
            "bytes": lambda: bytes.fromhex(first),
            "bytearray": lambda: bytearray.fromhex(first),
            "range": lambda: range(*map(self._decode, first)),
            "slice": lambda: slice(*map(self._decode, first)),
            "text": lambda: _from_text(first, *rest),
            "array": lambda: importlib.import_module("numpy").array(self._decode(first), *rest),
            "builtin": lambda: _BUILTIN_CLASSES[first],
        }
        return decoders[tag]()

    def _stand_in(self, tag: str, number: int, *details: Any) -> object:
        stand_in: object = Remote(self)
        kept = [stand_in]
        if tag == "exception":
            stand_in = type(details[0], (_exception_class(self._decode(details[1])),), {})
        elif tag == "subclass":  # As a named tuple: a copy of its data, with its attributes.
            data, attribute = self._decode(details[0]), kept[0].__getattr__  # type: ignore[attr-defined]
            assert not isinstance(data, (Remote, type))
            members = {"__getattr__": lambda _, name: attribute(name)}
            stand_in = type(type(data).__name__, (type(data),), members)(data)
        for one in (*kept, stand_in):
            self._their_numbers[id(one)] = number
            self._theirs[-id(one)] = one  # Held, so that no other object gets its id.
        return stand_in

    def _number(self, value: object) -> int:
        if id(value) not in self._own_numbers:
            self._own_numbers[id(value)] = len(self._own)
            self._own.append(value)
        return self._own_numbers[id(value)]


def _containers(operation: str, operands: Any) -> list[Any]:
    """Returns those arguments of a call that it may change in place."""
    arguments = [*operands[1], *operands[2].values()] if operation == "call" else []
    return [argument for argument in arguments if type(argument) in (list, dict, set)]


def _from_text(name: str, text: str) -> object:
    if name in _DATES:
        return getattr(importlib.import_module("datetime"), name).fromisoformat(text)
    return getattr(importlib.import_module(_BY_TEXT[name][0]), name)(text)


def _exception_class(found: Any) -> type:
    assert isinstance(found, type) and issubclass(found, Exception)
    return found


def _fail(why: str, status: int = 1) -> NoReturn:
    os.write(2, f"{why}\n".encode())
    os._exit(status)


class _Names(dict):
    """The tests' builtins. A name that is neither theirs nor Python's is the reply's."""

    def __init__(self, peer: Peer, modules: set[str]) -> None:
        super().__init__(vars(builtins))
        self._peer = peer
        self._solution: object = None
        self._modules = modules
        self.has_used_reply = False

    def __missing__(self, name: str) -> object:
        if name in self._modules:  # Or the reply could supply its own `math.isclose`.
            return importlib.import_module(name)
        try:
            return self.of_reply(name)
        except AttributeError:
            raise KeyError(name) from None

    def of_reply(self, name: str) -> object:
        if name == "__all__":  # `import *` must not replace any name of the tests'.
            return []
        if name in ("__path__", "__spec__"):  # The import system asks for these.
            raise AttributeError(name)
        if self._solution is None:  # Not sooner, since a program would fail to read its input.
            self._peer.send("value", None)
            _, self._solution = self._peer.next_result()
            if not isinstance(self._solution, Remote):
                _fail("The reply's code broke the connection to the tests.")
        value = getattr(self._solution, name)
        self.has_used_reply = True
        return value


def _run_code(code: str, peer: Peer) -> NoReturn:
    """The child's part: it runs the code as a module, and then serves the tests."""
    peer.next_result()
    solution = sys.modules["solution"] = types.ModuleType("solution")
    try:
        # With this file's future import, an annotation could use a name that was never imported.
        exec(compile(code, "solution.py", "exec", dont_inherit=True), vars(solution))
    except BaseException as error:
        _fail(f"The reply's code raised {type(error).__name__}: {error}")
    peer.send("value", solution)
    while True:
        peer.next_result()


def _run_tests(source: str, peer: Peer) -> None:
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    owners = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    called = {getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call)}
    standard = getattr(sys, "stdlib_module_names", {"math", "re", "collections", "itertools"})
    names = _Names(peer, owners & standard)
    # Such tests run solution.py as a program.
    names.has_used_reply = "solution.py" in source
    sys.modules["solution"] = types.ModuleType("solution")
    vars(sys.modules["solution"])["__getattr__"] = names.of_reply
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(tests)["__builtins__"] = names
    sys.argv = ["tests.py"]
    try:
        exec(compile(tree, "tests.py", "exec"), vars(tests))
    except SystemExit as ending:  # The tests' own, as from `unittest.main()`.
        if ending.code:  # Not passed on, since a count of 256 failures would become status 0.
            _fail(f"The tests exited with {ending.code}.")
    else:
        for name, value in list(vars(tests).items()):
            if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
                _run_if_test(name, value, is_called=name in called)
    assert names.has_used_reply, "The tests used nothing of the reply's."


def _run_if_test(name: str, value: Any, is_called: bool) -> None:
    """Runs what pytest would collect, unless the tests have called it themselves."""
    unittest = sys.modules.get("unittest")
    if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
        assert unittest.TextTestRunner().run(suite).wasSuccessful()
    elif isinstance(value, type) and name.startswith("Test"):
        for method in dir(value):
            if method.startswith("test") and callable(getattr(value, method)):
                case = value()
                getattr(case, "setup_method", lambda: None)()
                _run_if_test(method, getattr(case, method), is_called=False)
    elif name.startswith("test") and not is_called and not isinstance(value, type):
        result = value()
        if isinstance(result, types.CoroutineType):
            importlib.import_module("asyncio").run(result)


def _read_input(size: int) -> bytes:
    """Reads exactly that much. A buffer would take in the tests too soon."""
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or _fail("The input ended early.")
    return data


def main() -> None:
    """Standard input holds the code and then the tests. The arguments are their sizes in bytes."""
    if sys.platform == "linux":
        assert ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0) == 0
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The tests might catch a KeyboardInterrupt.
    code = _read_input(int(sys.argv[1]))
    with open("solution.py", "wb") as file:  # For tests that run it as a program.
        file.write(code)
    (from_tests, to_code), (from_code, to_tests) = os.pipe(), os.pipe()
    if os.fork() == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.close(to_code)
            os.close(from_code)
            _run_code(code.decode(), Peer(from_tests, to_tests, is_judge=False))
        finally:
            os._exit(1)
    os.close(from_tests)
    os.close(to_tests)
    tests = _read_input(int(sys.argv[2])).decode()
    try:
        _run_tests(tests, Peer(from_code, to_code, is_judge=True))
    except ModuleNotFoundError as error:
        if error.name is None:  # The reply's errors arrive with nothing but their arguments.
            raise
        _fail(f"No module named {error.name}", MISSING_MODULE_STATUS)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
