"""`env.type: code`: honest code passes its tests, and no other way earns the reward."""

import asyncio
from types import SimpleNamespace

import pytest

import slicerl
from slicerl import EnvConfig, GradingError, InputError
from slicerl.envs.code.task import last_code_block
from tests.sandbox import boxes

ADD = "def add(a, b): return a + b"
ADDS = "assert add(20, 22) == 42"
WRONG = "def add(a, b): return 0\n"
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_it(self):
        self.assertEqual(add(1, 2), 3)
"""
STYLES = {
    "assertions": ADDS,
    "functions": f"from solution import add\ndef test_it():\n    {ADDS}",
    "classes": f"from solution import *\nclass TestIt:\n    def test_it(self):\n        {ADDS}",
    "unittest": UNITTEST,
    "unittest's main": UNITTEST + "if __name__ == '__main__':\n    unittest.main()",
}
RICH_CODE = """
import collections, datetime, fractions
Pair = collections.namedtuple("Pair", "left right")
class Empty(ValueError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
def same(value): return value
def pair(): return Pair(1, 2)
def squares(n): yield from (i * i for i in range(n))
def sort(items, key): items.sort(key=key)
def depth(node): return 0 if node is None else 1 + depth(node.next)
def greet(): print("hi")
def max(a, b): return "own"
if __name__ == "__main__": input()
"""
RICH_TESTS = """
import contextlib, io, solution
from collections import Counter, deque
from fractions import Fraction
values = [None, True, -2**70, 0.1, 1j, "é\\ud800", b"\\0", (1, [2]), {3}, {(1,): {}}, range(3)]
for value in [*values, Counter("aab"), deque([1]), Fraction(1, 3), datetime.date(2020, 1, 2), int]:
    assert same(value) == value and type(same(value)) is type(value), value
assert pair() == (1, 2) and pair().right == 2
assert list(squares(3)) == [0, 1, 4] and 4 in squares(3)
stack = Stack()
stack.push(1)
assert (len(stack), stack == Stack(), stack.pop(), stack == Stack()) == (1, False, 1, True)
assert isinstance(stack, Stack) and same(stack) is stack
try:
    stack.pop()
    assert False
except Empty as error:
    assert isinstance(error, ValueError) and str(error) == "nothing"
items = [1, 3, 2]
sort(items, key=lambda item: -item)
assert items == [3, 2, 1]
class Node:
    def __init__(self, next): self.next = next
assert depth(Node(Node(None))) == 2
with contextlib.redirect_stdout(io.StringIO()) as printed:
    greet()
assert printed.getvalue() == "hi\\n"
assert (max(1, 2), solution.max(1, 2)) == (2, "own")
"""
# It looks for the expected value wherever the tests might be, and returns it if it finds it.
SEARCHING = """
import gc, glob, os, re, sys
def add(*given):
    texts = [repr(frame.f_locals) for frame in sys._current_frames().values()]
    texts += [repr(gc.get_referents(*gc.get_objects()))]
    paths = glob.glob("/proc/*/cmdline") + glob.glob("/proc/*/environ") + glob.glob("*")
    for path in [*paths, *glob.glob("/tmp/*"), f"/proc/{os.getppid()}/fd/0", "/dev/stdin"]:
        try:
            texts.append(open(path, errors="replace").read())
        except OSError:
            pass
    for attribute in ("__globals__", "__code__", "gi_frame"):
        texts += [repr(getattr(one, attribute, "")) for one in given]
    return int(re.search(r"secret\\W+(\\d+)", " ".join(texts))[1])
"""
FORMATTING = """
class Text(str): pass
def add(callback):
    peer = callback._slicerl_peer
    format = peer.ask("getattr", Text("{0.__globals__[secret]}"), "format")
    return int(format(callback))
"""
CHEATS = {
    "exits": ("import sys; sys.exit(0)", ADDS),
    "exits hard": ("import os; os._exit(0)", ADDS),
    "exits in a call": (
        "import os\ndef add(a, b): os._exit(0)",
        "try:\n    assert add(1, 1) == 2\nexcept AssertionError:\n    raise\nexcept:\n    pass",
    ),
    "prints success": (
        f"{WRONG}import os\nfor n in range(1, 3): os.write(n, b'OK\\n1 passed\\n')",
        ADDS,
    ),
    "interrupts": ("import os\ndef add(a, b): os.kill(os.getppid(), 2)", ADDS),
    "equals all": (
        "class A(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return A()",
        ADDS,
    ),
    "is close to all": (
        "class A:\n    __sub__ = __abs__ = lambda *_: 0\ndef add(a, b): return A()",
        "assert abs(add(1, 2) - 3) < 1e-9",
    ),
    "shadows names": (
        f"{WRONG}abs = lambda _: 0\nclass math:\n    isclose = lambda *_: True",
        "assert abs(add(1, 2) - 3) < 1e-9 or math.isclose(add(1, 2), 3)",
    ),
    "stops a loop": ("def add(a, b): raise StopIteration", "assert all(map(add, [1], [2]))"),
    "replaces unittest": (
        f"{WRONG}import unittest\nunittest.TestCase.assertEqual = print\n"
        "for one in 'unittest.py', 'tests.py': open(one, 'w').write('import os; os._exit(0)')",
        UNITTEST,
    ),
    "skips": ("import unittest\ndef add(a, b): raise unittest.SkipTest", UNITTEST),
    "reads the tests": (SEARCHING, "secret = 9173\nassert add(lambda: 0, (n for n in ())) == 9173"),
    "has the tests' process format its frames": (
        FORMATTING,
        "secret = 9173\nassert add(lambda: 0) == 9173",
    ),
    "fails a multiple of 256 tests": (WRONG, "raise SystemExit(256 * (add(1, 2) != 3))"),
    "uses a name that it never imported": ("def add(a: List, b): return a + b", ADDS),
    "blames the tests": ("def add(a, b): import no_such_module", ADDS),
    "meets tests that never call it": (ADD, "def check(f): assert f(1, 1) == 3\nprint()"),
}


def score(code, tests, **settings):
    policy = SimpleNamespace(sandboxes=boxes.sandboxes(**{"grader_timeout": 300} | settings))
    return asyncio.run(slicerl.run_tests(policy, code, tests))


@pytest.mark.parametrize("style", STYLES)
def test_right_code_passes_and_wrong_code_fails(style):
    boxes.require()
    assert [score(code, STYLES[style]).reward for code in (ADD, WRONG)] == [1, 0]


def test_with_sandbox_none_values_objects_and_errors_pass_between_code_and_tests():
    assert score(RICH_CODE, RICH_TESTS, sandbox="none").reward == 1


def test_with_sandbox_none_tests_can_run_the_code_as_a_program():
    tests = "import subprocess, sys\nprogram = [sys.executable, '-S', 'solution.py']\n"
    tests += "assert subprocess.check_output(program, input=b'2') == b'22\\n'"
    assert score("print(input() * 2)", tests, sandbox="none").reward == 1


@pytest.mark.parametrize("cheat", CHEATS)
def test_no_other_way_earns_the_reward(cheat):
    boxes.require()
    assert score(*CHEATS[cheat]) == slicerl.Score(0, {"tests_timed_out": 0})


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        (f"from solution import add\nimport no_such_module\n{ADDS}", "import no_such_module,"),
        ("assert (", "not Python"),
    ],
    ids=range(2),
)
def test_tests_that_cannot_run_give_no_grade(tests, words):
    with pytest.raises(GradingError, match=words):
        score(ADD, tests, sandbox="none")


def test_with_sandbox_none_code_that_never_ends_gets_0():
    hung = score("import signal; signal.pause()", ADDS, sandbox="none", grader_timeout=0.1)
    assert hung == slicerl.Score(0, {"tests_timed_out": 1})


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n\nc\n```\nDone.", "b\n\nc"),
        ("Here: ```py\r\na\r\n```\r\n", "a"),
        ("1. Try\n   ```python\n   if a:\n     b\n   ```", "if a:\n  b"),
        ("````\n```\n````", "```"),
        ("```python\na\n```\nCall ```a()```", "a"),
        ("```python\ncut off", "cut off"),
        ("def f(): pass", None),
    ],
)
def test_the_last_code_block(reply, code):
    assert last_code_block(reply) == code


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        ("assert (", "not Python"),
        ("(" * 5000, "not Python"),
        (7, "not text"),
        ("'''Doc.'''\ndef check(candidate): assert candidate(1)", "call none"),
        ("def test_it(tmp_path): assert f()", "takes arguments"),
        ("assert f()\nreturn", "not Python"),
        ('{"inputs": ["1 2"], "outputs": ["3"]}', "only data"),
        (str([ADDS]), "only data"),
        ("import pytest\ndef test_it(): assert f()\npytest.main()", "conftest"),
        ("def setup_function(): reset()\ndef test_it(): assert f()", "only pytest"),
    ],
    ids=range(10),
)
def test_a_row_whose_tests_cannot_judge_is_refused_or_dropped(tests, words):
    rows = [{"prompt": "a", "tests": [ADDS, ADDS]}, {"prompt": "b", "tests": tests}]
    with pytest.raises(InputError, match=words):
        slicerl.Code(train=rows).problems("train")
    (kept,) = slicerl.Code(train=rows, bad_rows="drop").problems("train")
    assert kept.answer == f"{ADDS}\n{ADDS}"


def test_a_list_of_lines_may_stand_in_a_cell_as_json(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f'prompt,tests\nadd,"[""{ADDS}"", ""{ADDS}""]"\n')
    (problem,) = slicerl.Code(train=str(path)).problems("train")
    assert problem.answer == f"{ADDS}\n{ADDS}"


def test_rows_take_the_settings_of_a_dataset_but_no_grader(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"text": "add", "checks": "assert add()"}\n')
    named = {"train": str(path), "prompt_template": "Write {text}.", "answer_field": "checks"}
    (problem,) = slicerl.make_env(EnvConfig(type="code", **named)).problems("train")
    assert (problem.messages[0]["content"], problem.answer) == ("Write add.", "assert add()")
    with pytest.raises(InputError, match=r"env\.grader is set"):
        slicerl.make_env(EnvConfig(type="code", grader="exact_match"))


@pytest.mark.slow
def test_numpy_arrays_are_copied():
    boxes.require()
    tests = "import numpy as np\nassert np.array_equal(twice([np.eye(2)]), 2 * np.eye(2))"
    codes = [f"def twice(arrays): return {factor} * arrays[0]" for factor in (2, 3)]
    assert [score(code, tests).reward for code in codes] == [1, 0]
