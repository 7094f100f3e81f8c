import json
import time

import pytest

from slicerl import redaction
from slicerl.config import settings
from slicerl.errors import InputError, RunError
from slicerl.redaction import REDACTED, redacted, remember_secrets, without_secrets


@pytest.mark.parametrize(
    ("url", "cleaned"),
    [
        ("https://me:s3cret@host/a.csv", "https://host/a.csv"),
        ("https://me@work:s3@cret@host:8080/a@v2.csv", "https://host:8080/a@v2.csv"),
        ("https://me:1234@host/a.csv", "https://host/a.csv"),
        ("HTTP://s3cret@host/a.csv", "HTTP://host/a.csv"),
        ("s3://KEY:s3/cr+et@bucket/a.csv", "s3://bucket/a.csv"),
        ("https://host/a.csv?X-Amz-Date=1&X-Amz-Signature=s3cret", "https://host/a.csv"),
        (
            "zip://a.csv::https://me:s3cret@host/a.zip?sig=s3cret%3D",
            "zip://a.csv::https://host/a.zip",
        ),
        ("http://host:8080/runs/first@40", "http://host:8080/runs/first@40"),
        ("gs://bucket/train-?.jsonl", "gs://bucket/train-?.jsonl"),
        ("regex:a:b@c?d=e", "regex:a:b@c?d=e"),
    ],
)
def test_a_url_is_stored_and_shown_without_its_secrets(url, cleaned):
    assert without_secrets(url) == cleaned
    error = InputError(f"Cannot read {url}: gone.", f"Check {url!r}.")
    assert (error.cause, error.remedy) == (f"Cannot read {cleaned}: gone.", f"Check {cleaned!r}.")
    assert str(RunError(f"Lost {url}, for good")) == f"Lost {cleaned}, for good"

    config = settings.build({"env.train": url, "env.task_args": {"urls": [url]}})
    stored = json.loads(json.dumps(settings.as_record(config)))["env"]
    assert (stored["train"], stored["task_args"]) == (cleaned, {"urls": [cleaned]})
    assert config.env.train == url


def test_a_long_text_is_cleaned_quickly():
    began = time.process_time()
    for unit in ("://a:", "://a?b", "@", "://a?b=.", "key=", "a"):
        without_secrets("http://a:" + unit * 10_000)
    assert time.process_time() - began < 5


KEY = "Zq7made4up9Key31"


@pytest.mark.parametrize(
    "form",
    [
        "Max retries exceeded with url: /v1/judge?model=a&key={} (Caused by ...)",
        "401 for headers {{'Authorization': 'Bearer {}', 'Accept': '*/*'}}",
        '{{\\"x-api-key\\": \\"{}\\"}}',
        "Authorization: Token {}",
        "Illegal header value b'Bearer {}'",
        "Client(api_key='{}', max_tokens=5)",
        "host=db user=me password={} port=5",
        "OPENAI_API_KEY={} python judge.py",
        "Incorrect key provided: sk-proj-{}abcdef.",
        "postgres://me:{}@db/answers",
    ],
)
def test_an_errors_text_loses_a_key_in_any_usual_form(form):
    cleaned = without_secrets(form.format(KEY))
    assert KEY not in cleaned
    assert without_secrets(cleaned) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512, eos_token='</s>', answer_key: 'solution', key=len",
        "env.task_args.api_key: Field required",
        "Send a Bearer authorization header.",
        "KeyError: 'token' (/data/sk-learn-is-a-library-name/grade.py, line 3)",
    ],
)
def test_an_errors_other_text_stays(text):
    assert without_secrets(text) == text


def test_a_key_of_the_environment_or_the_settings_is_found_with_no_name_beside_it(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    remember_secrets({"headers": {"Authorization": f"Bearer {KEY}"}, "api_key": "EMPTY"})
    said = f"from-the-environment and {KEY} are EMPTY"
    assert without_secrets(said) == f"{REDACTED} and {REDACTED} are EMPTY"


def test_options_lose_their_secrets_at_any_depth_and_keep_all_else():
    def options(key, pin):
        client = {"apiKey": key, "headers": {"Authorization": key, "X-Api-Key": key}}
        return {
            "judges": [{"client": client, "hf_token": key, "openai_key": key, "password": pin}],
            "credentials": {"user": [key]},
            "command": ["judge", "--api-key", key, "--fast"],
            "pairs": [["Cookie", key]],
            "max_tokens": 5,
            "eos_token": "END",
            "answer_key": "solution",
            "api_key_var": "OPENAI_API_KEY",
            "system_prompt": "Search at http://a.b/search?q=term",
        }

    stored = redacted({"env": {"task_args": options(KEY, 1234)}})
    assert stored == {"env": {"task_args": options(REDACTED, REDACTED)}}


def test_what_the_model_saw_and_wrote_stays():
    text = "Get http://me:pw@a.b/search?q=term with password='hunter22'"
    call = {"role": "assistant", "content": text, "tool_calls": [{"arguments": {"token": KEY}}]}
    record = {
        "config": {
            "env": {"system_prompt": text, "prompt_template": text, "grader": f"regex:{text}"},
            "model": {"template_args": {"note": text}},
            "sampling": {"stop": [text]},
        },
        "template": text,
        "examples": [{"messages": [call], "other_transcripts": [[call]], "answer": text}],
    }
    assert redacted(record) == record
