import functools

import slicerl
from slicerl.envs import graders
from slicerl.monitor.comparison import basis
from tests import engines

PROBLEMS = [slicerl.Problem("0", [{"role": "user", "content": "1 + 1"}], "2")]
GRADER = """
import functools

LIMIT = 3

@functools.cache
def is_short(response):
    return len(response) < LIMIT

def grade(response, answer, bonus=0.5):
    return (response == answer) + bonus * is_short(response)
"""


def test_the_basis_follows_what_a_grader_computes_and_nothing_else(model, tmp_path):
    job = engines.make_job(model)

    def of(grader, problems=PROBLEMS):
        return basis(job, slicerl.Dataset(grader=grader), problems)

    def of_file(name, code):
        (tmp_path / name).write_text(code)
        return of(f"{tmp_path / name}:grade")

    first = of_file("a.py", GRADER)
    assert of_file("b.py", f"# A comment\nsteps = 5\n{GRADER}") == first
    edits = [("3", "4"), ("<", ">"), ("0.5", "0.6"), ("==", "!=")]
    others = [of_file("a.py", GRADER.replace(*edit)) for edit in edits]
    for spec in ("math_answer", "exact_match", "regex:a", "regex:b", "1*regex:a", "2*regex:a"):
        assert of(spec) == of(spec)
        others.append(of(spec))
    others += [of(functools.partial(graders.exact_match, answer=text)) for text in "ab"]
    assert len({found["grader"] for found in [first, *others]}) == len(others) + 1

    assert {found["problems"] for found in others} == {first["problems"]}
    other_answer = [slicerl.Problem("0", PROBLEMS[0].messages, "3")]
    assert of("math_answer", other_answer)["problems"] != first["problems"]
