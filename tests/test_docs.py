"""The docs' examples and commands run, their links lead somewhere, and the settings are current.

To rewrite the generated tables: `uv run python -m tests.test_docs`.
"""

import functools
import itertools
import json
import re
import shlex

import pyarrow.parquet
import pytest

import slicerl
from slicerl.algorithms.presets import Algorithm
from slicerl.cli import commands
from slicerl.config import settings
from slicerl.config.suggestions import COUNTERPARTS
from slicerl.rundir.history import History
from tests import runs, tiny
from tests.runs import ROOT, command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FROM_ELSEWHERE = ROOT / "docs/from-trl-or-verl.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


SCRIPTS = {}
SHELL = ""
for page in PAGES:
    SHELL += "".join(blocks(page, "sh")).replace("\\\n", "")
    for number, code in enumerate(blocks(page, "python")):
        if "config = " in code:
            SCRIPTS[f"{page.stem}-{number}"] = code
COMMANDS = re.findall(r"(?:^|uv run (?:--extra \w+ )?)slicerl (\w[^#>\n]*)", SHELL, re.MULTILINE)


def settings_page():
    lines = [
        "# Settings",
        "",
        "A setting can be given in YAML, as a flag such as `--learner.kl_coef 0.04`, or in a",
        "script's `slicerl.Config`. Flags override the experiment, and `null` clears a setting.",
        "",
        "This page is generated from `src/slicerl/config/schema.py`, as is `slicerl train --help`.",
    ]
    sections = itertools.groupby(
        settings.SETTINGS.values(), lambda setting: setting.name.rpartition(".")[0]
    )
    for section, group in sections:
        lines += ["", f"## {section or 'The run'}", ""]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        lines += map(settings_row, group)
    return "\n".join(lines) + "\n"


def settings_row(setting):
    meaning = setting.help.replace("|", r"\|")
    if setting.choices:
        meaning += f" One of `{'`, `'.join(setting.choices)}`."
    if setting.python_only:
        meaning += " Only in a script."
    return f"| `{setting.name}` | `{json.dumps(setting.default)}` | {meaning} |"


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == settings_page()


def counterparts_page():
    """The page as it is, with the tables that end these two sections made anew."""
    names = ["| TRL | verl | slicerl | Note |", "|---|---|---|---|"]
    lacks = ["| TRL | verl | Here |", "|---|---|---|"]
    for row in COUNTERPARTS:
        cells = [as_code(row.trl), as_code(row.verl), *([as_code(row.ours)] if row.ours else [])]
        (names if row.ours else lacks).append(f"| {' | '.join([*cells, row.note])} |")
    sections = FROM_ELSEWHERE.read_text().split("\n## ")
    for title, table in ("Names", names), ("What slicerl lacks", lacks):
        (place,) = (n for n, text in enumerate(sections) if text.startswith(f"{title}\n"))
        sections[place] = "\n".join([sections[place].partition("\n|")[0], *table, ""])
    return "\n## ".join(sections)


def as_code(names):
    return ", ".join(f"`{name}`" for name in names.split())


def test_the_page_for_users_of_trl_and_verl_is_up_to_date():
    assert FROM_ELSEWHERE.read_text() == counterparts_page()
    section = FROM_ELSEWHERE.read_text().partition("## Defaults")[2].partition("\n## ")[0]
    stated = dict(re.findall(r"^\| `(.*?)` \| `(.*?)`", section, re.MULTILINE))
    config = slicerl.Config()
    defaults = settings.flatten(config)
    defaults["learner.aggregation"] = Algorithm.of(config.learner).aggregation
    assert len(stated) == section.count("\n| `") > 0
    assert stated == {name: json.dumps(defaults[name]).strip('"') for name in stated}


def test_a_file_and_a_reward_function_of_verls_work_as_the_page_says(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "2+2"}],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"bonus": 2},
    }
    (tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "data/train.parquet")
    theirs = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return (data_source == "sums") * (solution_str == ground_truth) * extra_info["bonus"]
"""
    (tmp_path / "reward.py").write_text(blocks(FROM_ELSEWHERE, "python")[1] + theirs)
    (text,) = blocks(FROM_ELSEWHERE, "yaml")
    given = settings.from_yaml("verl.yaml", text.encode())
    given |= {"model.name": model, "env.grader_processes": 0}
    env = slicerl.make_env(settings.build(given).env)
    assert [one.reward for one in slicerl.play_scripted(env, ["4", "5"], config=given)] == [2, 0]


def test_the_tests_on_the_page_about_testing_pass(model, monkeypatch):
    config = {"model.name": model, "env.grader_processes": 0}
    tiny_model = functools.partial(slicerl.play_scripted, config=config)
    monkeypatch.setitem(vars(slicerl), "play_scripted", tiny_model)
    names = {}
    exec(*blocks(ROOT / "docs/testing.md", "python"), names)
    assert len([test() for name, test in names.items() if name.startswith("test_")]) == 2


@pytest.fixture(scope="module")
def briefly(tmp_path_factory):
    """Flags that make any experiment one small step of a tiny model, whose tokens are letters."""
    model = tiny.make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024)
    sizes = {"prompts_per_step": 2, "group_size": 2, "max_prompt_tokens": 128, "max_new_tokens": 8}
    sizes |= {"max_episode_tokens": None}
    values = {"model.name": model, "steps": 1, "cluster.mode": "debug", "eval.problems": 2}
    values |= {"env.grader_processes": 0}
    return runs.flags(values | {f"sampling.{name}": size for name, size in sizes.items()})


@pytest.mark.parametrize("name", [*SCRIPTS, "arithmetic", "curriculum", "guessing", "trl_port"])
def test_an_example_trains(name, briefly, tmp_path, capsys):
    (tmp_path / "example.py").write_text(
        SCRIPTS.get(name) or (ROOT / f"experiments/{name}.py").read_text()
    )
    command(capsys, "train", tmp_path / "example.py", *briefly, "--run_dir", tmp_path / "run")
    (step,) = History.open(str(tmp_path / "run")).steps()
    assert (step["episodes"], step["ungraded"]) == (4, 0)


def test_the_table_of_commands_runs(briefly, tmp_path, capsys):
    listed = re.findall(
        r"^\| `slicerl (.*?)` \|", (ROOT / "docs/runs.md").read_text(), re.MULTILINE
    )
    assert {line.split()[0] for line in listed} == set(commands.slicerl.commands)
    places = {"DIR": "", "EXPERIMENT": "experiment.py", "RUN_DIR": "run", "OUT_DIR": "out"}
    filled = {name: tmp_path / place for name, place in places.items()}
    for line in sorted(listed, key=lambda line: not line.startswith("init")):
        filled["N"] = 1 if line.startswith("export") else 0  # Step 0 makes the first checkpoint.
        words = [filled.get(word, word) for word in re.sub(r"[][]", "", line).split()]
        # These need a process of their own, or slices, and have their own tests.
        if words[0] not in ("plan", "serve", "infra"):
            assert command(capsys, *words, *(briefly if "EXPERIMENT" in line else []))


def test_the_commands_in_shell_examples_are_understood(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "train experiments/arithmetic.py" in COMMANDS
    for line in COMMANDS:
        name, *words = shlex.split(line)
        arguments = commands.slicerl.commands[name].make_context(name, words).params
        if "flags" in arguments:
            settings.build(arguments["flags"].experiment().values)
    scripts = re.findall(r"\b(?:benchmarks|experiments)/\w+\.py", SHELL)
    assert [path for path in scripts if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


if __name__ == "__main__":
    (ROOT / "docs/settings.md").write_text(settings_page())
    FROM_ELSEWHERE.write_text(counterparts_page())
