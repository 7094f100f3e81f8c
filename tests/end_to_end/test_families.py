"""A whole run of each family. tests/reference/exports.py holds what it leaves against torch."""

import numpy as np
import pytest

from slicerl.checkpoints.export import export
from tests import engines, oracle, reference, runs, tiny, tiny_families


@pytest.mark.slow
@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_it_trains_resumes_and_exports_the_policy_that_then_samples(variant, tmp_path):
    # Every other family, and of those with two forms one, trains adapters against a KL term.
    has_lora = list(tiny.FAMILIES).index(variant) % 2 == 0
    lora = {"learner__lora_rank": 2, "learner__kl_coef": 0.01} if has_lora else {}
    model = tiny.make_model(tmp_path / "model", variant)
    given = runs.values(
        model, tmp_path, steps=2, env__eval=None, sampling__max_new_tokens=32, **lora
    )
    runs.train(given)
    export(given["run_dir"], f"{tmp_path}/export")
    if has_lora:
        export(given["run_dir"], f"{tmp_path}/adapter", adapter=True)
    history = runs.train(given | {"steps": 3})
    assert all(row["updated"] and row["mismatch_kl"] < 1e-8 for row in history.steps())

    exported = engines.make_job(f"{tmp_path}/export")
    weights = engines.file_weights(exported)
    rows = list(history.rollouts(2))
    assert max(len(row["tokens"]) for row in rows) > 2 * tiny_families.WINDOW
    for row in rows:
        start = row["sampled"].index(True)
        wanted = oracle.logprobs(exported, weights, row["tokens"][:start], row["tokens"][start:])
        np.testing.assert_allclose(row["logprobs"][start:], wanted, atol=1e-4)

    tokens = reference.load("logits")["tokens"]
    logits = oracle.logits(exported, weights, tokens)
    base = engines.make_job(model)
    assert np.abs(logits - oracle.logits(base, engines.file_weights(base), tokens)).max() > 0.05
    np.save(tmp_path / "logits.npy", logits)
