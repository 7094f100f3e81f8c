import dataclasses
import enum
import json
import pickle
import shlex
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

import slicerl
from slicerl.cli import commands
from slicerl.config import settings
from slicerl.driver import experiment
from tests import runs
from tests.config.loading import load


@pytest.mark.parametrize(
    "text",
    [
        "End with #### 5",
        "Format: a number",
        "007",
        "true",
        "[a",
        "- x",
        "--terse",
        "--json",
        "-h",
        "",
        " a\n",
    ],
)
def test_text_flags_are_taken_verbatim(text):
    assert load(None, "--env.system_prompt", text).env.system_prompt == text
    assert load(None, f"--env.system_prompt={text}").env.system_prompt == text


def test_flags_go_on_top_of_the_file_and_numbers_are_read_as_people_write_them(tmp_path):
    path = tmp_path / "experiment.yaml"
    path.write_text("steps: 5\nlearner:\n  learning_rate: 1e-5\nenv:\nsampling.group_size: 3\n")
    config = load(
        path, "--steps", "1e3", "--env.answer_field", "null", "--model.chat_template", "none"
    )
    assert (config.steps, config.learner.learning_rate, config.sampling.group_size) == (
        1000,
        1e-5,
        3,
    )
    assert (config.env.answer_field, config.model.chat_template) == (None, "none")
    assert load(None, "--model.template_args", "{enable_thinking: false}").model.template_args == {
        "enable_thinking": False
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("steps: 5\r\nenv:\r\n  system_prompt: é\r\n".encode(encoding))
    assert load(tmp_path / "a.yaml") == slicerl.Config(
        steps=5, env=slicerl.EnvConfig(system_prompt="é")
    )


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--model.name", "--steps", "3"], "--model.name has no value"),
        (["--lr", "1", "--steps", "0", "--quiet"], "3 problems"),
        (["--max_lag=1"], "Did you mean replay.max_lag"),
        (["a.yaml", "--env.system_prompt", "Be", "brief"], "'brief' is not a flag"),
    ],
)
def test_bad_flags(words, named):
    with pytest.raises(slicerl.InputError, match=named):
        load(None, *words)


def test_main_takes_flags_and_explains_them(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--help"])
    slicerl.main(slicerl.Config())
    assert "--sampling.group_size" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["mine.py", "other.py"])
    with pytest.raises(SystemExit, match="2"):
        slicerl.main(slicerl.Config())
    assert "'other.py' is not a flag" in capsys.readouterr().err


def test_what_was_written_is_known_even_where_it_is_the_default(tmp_path):
    (tmp_path / "a.yaml").write_text("env: {type: math, eval: null}")
    (tmp_path / "a.py").write_text(
        "from slicerl import *\nconfig = Config(env=EnvConfig(type='math', eval=None))"
    )
    expected = {"type": "math", "eval": None, "answer_field": "answer"}
    for name in ("a.yaml", "a.py"):
        env = load(tmp_path / name, "--env.answer_field", "answer").env
        assert settings.written(env) == expected
    assert settings.written(pickle.loads(pickle.dumps(env))) == expected
    assert settings.written(dataclasses.replace(env, task="t")) == expected | {"task": "t"}
    assert settings.written(slicerl.EnvConfig(**dataclasses.asdict(env))) == {"type": "math"}


def test_a_built_in_tasks_recipe_yields_to_a_config_in_python():
    config = slicerl.Config(env=slicerl.EnvConfig(type="arithmetic"))
    assert settings.build(experiment.Experiment.of(config, None).values) == config


def test_every_fault_is_reported_at_once():
    wrong = {
        "steps": "2.5",
        "seed": -1,
        "lr": 1,
        "model": "x",
        "learner.algorithm": "ppo",
        "run_dir": None,
    }
    wrong |= {
        "sampling.temperature": "nan",
        "sampling.ignore_eos": "maybe",
        "max_lag": 1,
        "learner.loss": "mine",
    }
    with pytest.raises(slicerl.InputError) as raised:
        settings.build(wrong)
    assert [error.cause.split()[0] for error in raised.value.parts()] == list(wrong)
    assert "Did you mean replay.max_lag?" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.yaml", "steps: 1\nsteps: 2\n", "line 2 is not valid YAML: steps is given twice"),
        ("a.yaml", "env:\n  system_prompt: Format: a number\n", "line 2"),
        ("a.yaml", "env:\n  system_prompt: End with #### 5\n", "line 2"),
        ("a.yaml", "env:\n\ttype: math\n", r"line 2 .* The line is '\\ttype: math'"),
        ("a.yaml", "steps:\xa05\nseed: 1\n", "plain spaces"),
        ("a.yaml", "- steps\n", "does not hold settings"),
        ("a.py", "steps = 3\n", "defines no `config`"),
        ("a.py", "import slicerl\nconfig = slicerl.Config(step=3)\n", "line 2 raised TypeError"),
        ("a.py", "config = 3\n", "The config is 3"),
        ("a.txt", "", "not an experiment"),
    ],
)
def test_a_bad_experiment_file(tmp_path, name, text, named):
    (tmp_path / name).write_text(text)
    with pytest.raises(slicerl.InputError, match=named):
        load(tmp_path / name)


def test_a_script_that_calls_main_with_no_guard_is_only_loaded(tmp_path):
    (tmp_path / "a.py").write_text(
        "import slicerl\nslicerl.main(slicerl.Config(steps=7), slicerl.Dataset())\n"
    )
    loaded = experiment.load(str(tmp_path / "a.py"), {"seed": "3"})
    assert (settings.build(loaded.values), loaded.env) == (
        slicerl.Config(steps=7, seed=3),
        slicerl.Dataset(),
    )


def test_the_shipped_experiment_is_the_built_in_task_with_a_schedule():
    schedule = ["--learner.learning_rate", "2e-5", "--learner.decay", "linear"]
    shipped = load(runs.ROOT / "experiments/arithmetic.py")
    assert load(None, "--env.type", "arithmetic", *schedule) == shipped


def test_light_commands_import_neither_jax_nor_ray():
    code = """
import sys
from slicerl import cli
run = sys.argv[1]
for words in (["--help"], ["train", "--help"], ["metrics", run], ["rollouts", run]):
    try:
        cli.run(words)
    except SystemExit as ending:
        assert ending.code == 0
assert not {"jax", "ray", "transformers", "levanter", "draccus"} & set(sys.modules)
"""
    run_dir = runs.ROOT / "tests/stored/format-1/run"
    subprocess.run([sys.executable, "-c", code, run_dir], check=True, stdout=subprocess.DEVNULL)


def test_the_start_of_an_option_stands_for_it(capsys):
    run_dir = str(runs.ROOT / "tests/stored/format-1/run")
    printed = []
    for options in (["--step", "0", "--json"], ["--st=0", "--j"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            commands.run(["rollouts", run_dir, *options])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


@pytest.mark.parametrize(
    ("flag", "texts"),
    [
        ("</answer>", ["</answer>"]),
        ("#### ", ["#### "]),
        (r'["[END]", "\n\n"]', ["[END]", "\n\n"]),
        ("[<|im_end|>, 007, no]", ["<|im_end|>", "007", "no"]),
        ("[]", []),
        ("[END]", ["[END]"]),
        ("[/INST]", ["[/INST]"]),
        ("[[a]]", ["[[a]]"]),
        ("[</answer>]", ["</answer>"]),
    ],
)
def test_a_list_of_texts_as_a_flag(flag, texts):
    assert load(None, "--sampling.stop", flag).sampling.stop == texts


@pytest.mark.parametrize("flag", ["", '[""]', "[[a], b]", '["a', "null"])
def test_a_bad_list_of_texts(flag):
    with pytest.raises(slicerl.InputError, match=r"sampling\.stop"):
        load(None, "--sampling.stop", flag)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("010", 10),
        ("-09", -9),
        ("1_000", 1000),
        ("0x1f", 31),
        ("1e-5", 1e-5),
        ("1.5E3", 1500.0),
        ("1:30", "1:30"),
        ("2024-13-01", "2024-13-01"),
        ("=", "="),
        ("no", False),
        ("'no'", "no"),
        ("~", None),
        (json.dumps("😀"), "😀"),
    ],
)
def test_yaml_means_what_it_seems_to(tmp_path, text, value):
    (tmp_path / "a.yaml").write_text(f"env:\n  task_args:\n    on: {text}\n")
    for config in (load(tmp_path / "a.yaml"), load(None, "--env.task_args", f"on: {text}")):
        assert repr(config.env.task_args) == repr({"on": value})


def test_text_in_yaml_is_verbatim_and_a_number_is_decimal(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "seed: 010\nrun_dir: 2024-01-01\nmodel: {revision: 0123e45}\nprofile_steps: [010]\n"
        "env: {<<: {answer_field: no}, prompt_field: 1.10}\nsampling: {stop: [007], ignore_eos: on}"
    )
    config = load(tmp_path / "a.yaml")
    assert (config.seed, config.profile_steps, config.sampling.ignore_eos) == (10, [10], True)
    assert (config.run_dir, config.model.revision) == ("2024-01-01", "0123e45")
    assert (config.env.answer_field, config.env.prompt_field) == ("no", "1.10")
    assert config.sampling.stop == ["007"]


def chain_of(link, length):
    links = [f"a{n}: &a{n} {link.replace('*', f'*a{n - 1}')}" for n in range(1, length)]
    return "{" + ", ".join(["a0: &a0 {x: 1}", *links]) + "}"


BEYOND_LIMITS = {
    "lists": ("[" * 2000 + "]" * 2000, "100 levels"),
    "mappings": ("{a: " * 2000 + "}" * 2000, "100 levels"),
    "itself": ("&a {b: *a}", "100 levels"),
    "deep aliases": (chain_of("{<<: *}", 2000), "100 levels"),
    "many aliases": (chain_of("[*, *, *, *]", 40), "1 MiB"),
    "many merges": (chain_of("{<<: [*, *, *, *]}", 40), "1 MiB"),
    "long": ("[" + "1, " * 2**20 + "]", "1 MiB"),
}


@pytest.mark.parametrize(("text", "limit"), BEYOND_LIMITS.values(), ids=BEYOND_LIMITS)
def test_yaml_beyond_a_limit_is_refused_quickly(tmp_path, text, limit):
    (tmp_path / "a.yaml").write_text(f"env:\n  task_args: {text}")
    for words in ([tmp_path / "a.yaml"], [None, "--env.task_args", text]):
        began = time.process_time()
        with pytest.raises(slicerl.InputError, match=f"limit of {limit}"):
            load(*words)
        assert time.process_time() - began < 5


@pytest.mark.parametrize(
    "text", ["1:30", "!!int x", "!!bool x", pytest.param("9" * 5000, id="long"), "{[a]: 1}"]
)
def test_a_value_that_is_no_number_is_refused(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"steps: {text}")
    with pytest.raises(slicerl.InputError):
        load(tmp_path / "a.yaml")


MUON = "learner: {optimizer: {type: muon, learning_rate: 1e-4, lr_schedule: {type: power}}}"
FROM_FILE = {"type": "muon", "learning_rate": 1e-4, "lr_schedule": {"type": "power"}}


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (MUON, "", FROM_FILE),
        ("learner: {optimizer: muon}", "", {"type": "muon"}),
        ("learner.optimizer.type: muon", "", {"type": "muon"}),
        ("", "--learner.optimizer muon", {"type": "muon"}),
        ("", "--learner.optimizer '{type: lion, beta1: 0.5}'", {"type": "lion", "beta1": 0.5}),
        (
            "",
            "--learner.optimizer.nesterov no --learner.optimizer.type=muon --steps 3",
            {"type": "muon", "nesterov": False},
        ),
        (MUON, "--learner.optimizer.momentum 0.9", FROM_FILE | {"momentum": 0.9}),
        (MUON, "--learner.optimizer '{learning_rate: 2e-4}'", FROM_FILE | {"learning_rate": 2e-4}),
        (MUON, "--learner.optimizer lion", FROM_FILE | {"type": "lion"}),
        (
            MUON,
            "--learner.optimizer.lr_schedule.b -0.5",
            FROM_FILE | {"lr_schedule": {"type": "power", "b": -0.5}},
        ),
        (MUON, "--learner.optimizer null", None),
        (MUON, "--learner.optimizer null --learner.optimizer.type lion", {"type": "lion"}),
    ],
)
def test_an_optimizer_is_a_mapping_that_flags_merge_over(tmp_path, text, flags, expected):
    (tmp_path / "a.yaml").write_text(text)
    config = load(tmp_path / "a.yaml", *shlex.split(flags))
    assert config.learner.optimizer == expected
    assert settings.flatten(settings.as_record(config))["learner.optimizer"] == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--learner.optimizer.momentum 0.9", "Name the optimiser's type"),
        ("--learner.optimizer 3", "Name the optimiser's type"),
        ("--learner.optimizer '[muon]'", "Name the optimiser's type"),
        ("--learner.optimizer.type", "--learner.optimizer.type has no value"),
    ],
)
def test_a_bad_optimizer_flag(flags, named):
    with pytest.raises(slicerl.InputError, match=named):
        load(None, *shlex.split(flags))


def test_an_optimizer_object_is_kept_and_stored_by_name():
    own = types.SimpleNamespace(init=None, update=None)
    config = settings.build({"learner.optimizer": own})
    assert config.learner.optimizer is own
    assert settings.as_record(config)["learner"]["optimizer"] == "SimpleNamespace"
    with pytest.raises(slicerl.InputError, match="Keep to numbers"):
        settings.build({"learner.optimizer": {"type": "muon", "lr_schedule": own}})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", True),
        ("steps", None),
        ("steps", 2.5),
        ("steps", np.float32(2.5)),
        ("steps", [3]),
        ("sampling.temperature", True),
        ("sampling.temperature", "inf"),
        ("sampling.ignore_eos", 1),
        ("sampling.ignore_eos", None),
        ("run_dir", 5),
        ("run_dir", ["a"]),
        ("env.system_prompt", {"a": 1}),
        ("sampling.stop", [1]),
        ("sampling.stop", [None]),
        ("profile_steps", [True]),
        ("profile_steps", [-1]),
        ("env.task_args", [("a", 1)]),
        ("env.task_args", {1: "a"}),
        ("env.train", [["a"]]),
    ],
    ids=str,
)
def test_what_draccus_would_convert_in_silence_is_refused(name, value):
    with pytest.raises(slicerl.InputError, match=f"^{name} is "):
        settings.build({name: value})


def test_pythons_own_spellings_of_a_value_are_decoded():
    preset = enum.Enum("Preset", {"DAPO": "dapo"}, type=str)
    config = settings.build(
        {
            "run_dir": Path("runs/a"),
            "steps": np.int64(3),
            "profile_steps": range(2),
            "sampling.temperature": 2,
            "sampling.stop": ("a", "b"),
            "learner.algorithm": preset.DAPO,
            "env.train": (Path("a"), "b"),
        }
    )
    decoded = settings.flatten(config, only_written=True)
    assert repr(sorted(decoded.items())) == repr(
        [
            ("env.train", ["a", "b"]),
            ("learner.algorithm", "dapo"),
            ("profile_steps", [0, 1]),
            ("run_dir", "runs/a"),
            ("sampling.stop", ["a", "b"]),
            ("sampling.temperature", 2.0),
            ("steps", 3),
        ]
    )


def test_decoding_settings_does_not_change_how_draccus_decodes_other_configs():
    code = """
import dataclasses, draccus
from slicerl.config import settings
registered = dict(draccus.decode.registry)
settings.build({name: setting.default for name, setting in settings.SETTINGS.items()})
assert draccus.decode.registry == registered
# The type of Levanter's weight_decay_modules: the members of env.train's, in the other order.
Other = dataclasses.make_dataclass("Other", [("modules", list[str] | str | None)])
assert draccus.decode(Other, {"modules": ["a"]}).modules == ["a"]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
