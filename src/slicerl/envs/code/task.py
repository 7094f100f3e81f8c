"""`env.type: code`: the last code block of a reply is run against its row's tests, in a sandbox."""

import ast
import asyncio
import functools
import os
import re
import textwrap
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

from slicerl.chat.messages import after_thinking, from_json
from slicerl.envs.code import judge
from slicerl.envs.data.problems import RowFormat
from slicerl.envs.dataset import Dataset
from slicerl.envs.protocol import whole_reply
from slicerl.envs.reward_funcs import RewardFunc
from slicerl.envs.tools import reply_with_tools
from slicerl.errors import GradingError, InputError
from slicerl.types import Problem, Score

_OPENING_FENCE = re.compile(r"(`{3,})[^`]*$")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_INERT = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_CHECKS = (ast.Assert, ast.Call, ast.Raise)
_HOW_TO_TEST = (
    "Give Python source with assertions, functions named test_* that take no arguments, or "
    "unittest cases."
)

_places: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
    weakref.WeakKeyDictionary()
)


async def run_tests(policy: Any, code: str, tests: str, *, image: str | None = None) -> Score:
    """Runs Python code against tests in a new sandbox. The reward is 1 if they pass, and else 0.

    They fail if they take longer than `env.grader_timeout`. The code cannot read or change them.
    Tests that can judge no code raise GradingError, since a model may have written them too.
    """
    try:
        tests = _checked(tests, "run_tests")
    except InputError as error:
        raise GradingError(f"{error.cause} {error.remedy}") from None
    sources = [text.encode(errors="replace") for text in (code, tests)]
    command = ["python3", "-I", "-c", _judge(), *(str(len(source)) for source in sources)]
    # One at a time on each core, so that a crowd of episodes makes no test run out of time.
    places = _places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_cores()))
    async with places, policy.sandboxes.open(image) as box:
        result = await box.run(command, box.spec.timeout, input=b"".join(sources))
    if result.exit_code == judge.MISSING_MODULE_STATUS:
        name = result.output.rpartition("No module named ")[2].partition("\n")[0]
        raise GradingError(
            f"The tests import {name:.200}, which the sandbox's Python lacks. Install it there. "
            "The reply's code is the module `solution`."
        )
    has_passed = result.exit_code == 0 and not result.timed_out
    return Score(float(has_passed), {"tests_timed_out": float(result.timed_out)})


def last_code_block(reply: str) -> str | None:
    """Returns the content of the last fenced block. As in Markdown, the text's end closes one."""
    block: list[str] | None = None
    fence = None
    for line in re.split(r"\r?\n", reply):
        if fence is None:
            if opening := _OPENING_FENCE.search(line[-200:]):
                is_inline = line.count(opening[1]) > 1
                fence, block = (None, block) if is_inline else (opening[1], [])
        elif line.strip().startswith(fence) and not line.strip().strip("`"):
            fence = None
        elif block is not None:
            block.append(line)
    return None if block is None else textwrap.dedent("\n".join(block))


@dataclass(frozen=True, kw_only=True)
class Code(Dataset):
    """Rows of a `prompt` and its `tests`. A reply earns 1 if its last code block passes them."""

    prompt_field: str = "prompt"
    answer_field: str | None = "tests"
    grader: Any = field(default=run_tests, init=False)
    reward_funcs: Sequence[RewardFunc] = field(default=(), init=False)
    reward_weights: None = field(default=None, init=False)
    has_pairs: bool = field(default=False, init=False)
    needs_sandbox: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "grader", run_tests)  # On the class it would be a method.
        if self.answer_field is None:
            raise InputError("env.answer_field is null.", "Name the field that holds the tests.")
        super().__post_init__()

    async def play(self, problem: Problem, policy: Any) -> Score:
        reply = whole_reply(policy, await self._final_reply(problem, policy))
        code = last_code_block(after_thinking(reply))
        if code is None:
            return Score(0.0, {"has_code": 0.0, "tests_timed_out": 0.0})
        score = await run_tests(policy, code, problem.answer)
        return Score(score.reward, {"has_code": 1.0, **score.metrics})

    async def _final_reply(self, problem: Problem, policy: Any) -> str:
        if self.tools:
            return await reply_with_tools(policy, problem.messages, self.tools)
        return await policy.reply(problem.messages, problem.tools)

    def _check_template(self, template: Any) -> None:
        if self.prompt_field == Code.prompt_field:  # The default need not be in the template.
            return Dataset(answer_field=self.answer_field)._check_template(template)
        return super()._check_template(template)

    def _row_format(self) -> RowFormat:
        plain = super()._row_format()
        return _TestsFormat(**{one.name: getattr(plain, one.name) for one in fields(RowFormat)})


class _TestsFormat(RowFormat):
    def answer(self, fields: Mapping[str, object], where: str) -> object:
        return _checked(super().answer(fields, where), where)


def _checked(tests: object, where: str) -> str:
    """Returns tests as one source. Raises InputError if they would pass or fail every reply."""
    if isinstance(tests, str) and tests.lstrip().startswith("["):  # A list in a table's cell.
        tests = from_json(tests)
    if isinstance(tests, list | tuple) and all(isinstance(line, str) for line in tests):
        tests = "\n".join(tests)
    if not isinstance(tests, str):
        raise InputError(f"{where}: the tests are {tests!r:.60}, which is not text.", _HOW_TO_TEST)
    if fault := _fault_of(tests):
        raise InputError(f"{where}: the tests {fault}.", _HOW_TO_TEST)
    return tests


def _fault_of(tests: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(tests)
            compile(tree, "tests.py", "exec")  # The parser lets a stray `return` pass.
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"are not Python: {error}"
    nodes = list(ast.walk(tree))
    if any(_is_pytest_main(node) for node in nodes):
        return "call pytest.main, which would load any conftest.py that the reply writes"
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    methods = [node for owner in classes for node in owner.body]
    functions = [node for node in (*tree.body, *methods) if isinstance(node, _FUNCTIONS)]
    for function in functions:
        if _is_pytest_setup(function) and function.name not in used:
            return f"have {function.name}, which only pytest itself would call"
    cases = [function for function in functions if function.name.startswith("test")]
    for case in cases:
        needed = len(case.args.args) - len(case.args.defaults) - (case in methods)
        is_patched = "patch" in " ".join(map(ast.unparse, case.decorator_list))
        if needed > 0 and case.name not in used and not is_patched:
            return f"have {case.name}, which takes arguments that nothing gives it"
    statements = [node for node in tree.body if not isinstance(node, _INERT)]
    if not cases and all(isinstance(getattr(one, "value", 0), ast.Constant) for one in statements):
        return "only define things, and call none of them"
    if not any(isinstance(node, _CHECKS) for node in nodes):
        return "are only data, with no assertion and no call"
    return None


def _is_pytest_setup(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Returns whether it prepares tests in a way that the judge lacks."""
    if function.name == "setup_method":
        return len(function.args.args) - len(function.args.defaults) > 1
    is_automatic = "autouse=True" in " ".join(map(ast.unparse, function.decorator_list))
    return is_automatic or function.name in ("setup_module", "setup_function", "setup_class")


def _is_pytest_main(node: ast.AST) -> bool:
    is_main = isinstance(node, ast.Attribute) and node.attr == "main"
    return is_main and ast.unparse(node) == "pytest.main"


@functools.cache
def _judge() -> str:
    return Path(judge.__file__).read_text()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
