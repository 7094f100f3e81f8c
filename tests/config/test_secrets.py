import json
import time

import pytest

from slicerl.config import settings
from slicerl.errors import InputError, RunError, without_secrets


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
    for unit in ("://a:", "://a?b", "@", "://a?b=."):
        without_secrets("http://a:" + unit * 10_000)
    assert time.process_time() - began < 5
