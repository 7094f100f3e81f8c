"""The real SDK against the server, on a tiny model. It gets a base URL and a made-up key."""

import asyncio
import contextlib
import json
import pickle
import signal
import socket
import threading
import types
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import tinker
from safetensors.numpy import load_file
from tinker.proto.request_conv import forward_backward_request_to_proto

from slicerl.errors import LearnerLostError
from slicerl.rundir.history import History
from slicerl.tinker import clients, futures, server
from slicerl.tinker.experiment import ServedExperiment
from slicerl.tinker.losses import TinkerLoss
from tests import oracle, runs, tiny
from tests.tinker import torch_losses

KEY = "tml-made-up"
TEXT = [tiny.BOS, *tiny.ids("the cat sat on the mat, then")]
PROMPT = tinker.ModelInput.from_ints(TEXT[:4])
FAST = tinker.AdamParams(learning_rate=0.02)
STILL = tinker.AdamParams(learning_rate=0)
CONTEXT = 64


def values(model, folder, **changes):
    given = {"run_dir": str(folder), "model.name": model, "cluster.mode": "debug"}
    given |= {"sampling.max_episode_tokens": CONTEXT, "learner.microbatch_tokens": 128}
    return given | {"sampling.slots": 8} | changes


@contextlib.contextmanager
def serving(given):
    """Runs a server on a thread of this process."""
    experiment = ServedExperiment(given)
    loop, stopped = asyncio.new_event_loop(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as bound:
        url = "http://{}:{}".format(*bound.getsockname())
        state = clients.Clients(experiment, lambda: None)
        main = server.serve_until(stopped, state, bound, KEY)
        thread = threading.Thread(target=loop.run_until_complete, args=[main])
        thread.start()
        try:
            with (
                tinker.ServiceClient(base_url=url, api_key=KEY) as service,
                httpx.Client(
                    base_url=f"{url}/api/v1", headers={"X-API-Key": KEY}, timeout=None
                ) as http,
            ):
                rest = tinker.RestClient(base_url=url, api_key=KEY)
                yield types.SimpleNamespace(
                    url=url,
                    service=service,
                    rest=rest,
                    http=http,
                    experiment=experiment,
                    state=state,
                )
        finally:
            loop.call_soon_threadsafe(stopped.set)
            thread.join()
            loop.close()


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """Whatever the tests ask of it, it connects to no other host."""
    reached, connect = [], socket.socket.connect

    def noting(self, address):
        reached.append(address[0])
        assert address[0] == "127.0.0.1"
        return connect(self, address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", noting)
        with serving(values(model, tmp_path_factory.mktemp("tinker"))) as served:
            yield served
    assert set(reached) <= {"127.0.0.1"}


@pytest.fixture
def client(served, model):
    return served.service.create_lora_training_client(model, rank=2).result()


def datum(tokens=TEXT, **inputs):
    inputs = inputs or {"weights": [1.0] * (len(tokens) - 1)}
    model_input = tinker.ModelInput.from_ints(tokens[:-1])
    return tinker.Datum(model_input, {"target_tokens": tokens[1:], **inputs})


def outputs(future):
    return [output["logprobs"].to_numpy() for output in future.result().loss_fn_outputs]


def logprobs(client):
    return outputs(client.forward([datum()], "cross_entropy"))[0]


def train(client, steps=1, adam=FAST):
    for _ in range(steps):
        passed, stepped = (
            client.forward_backward([datum()], "cross_entropy"),
            client.optim_step(adam),
        )
    assert stepped.result().metrics["updated"]
    return passed.result().metrics["loss:sum"]


def expected(served, tokens, folder=None):
    """The log-probs of all tokens but the first, under a model's files."""
    weights = load_file(f"{folder or served.experiment.name}/model.safetensors")
    return oracle.logprobs(served.experiment, weights, tokens[:1], tokens[1:])


def assert_samples_from(sampler, logprobs_of):
    params = tinker.SamplingParams(max_tokens=6, seed=1)
    response = sampler.sample(PROMPT, 2, params, include_prompt_logprobs=True).result()
    assert response.prompt_logprobs[0] is None
    for sequence in response.sequences:
        found = [*response.prompt_logprobs[1:], *sequence.logprobs]
        np.testing.assert_allclose(found, logprobs_of([*TEXT[:4], *sequence.tokens]), atol=2e-4)


def run_dir(served, client):
    return f"{served.experiment.root}/{client.model_id.replace(':', '-')}"


@pytest.mark.parametrize("case", torch_losses.CASES)
def test_a_loss_has_the_value_and_the_slopes_that_torch_gives(case):
    name, options = torch_losses.CASES[case]
    given = torch_losses.example()
    loss, slopes = TinkerLoss.of(name, options).evaluate(given, torch_losses.inputs(name, given))
    stored = np.load(torch_losses.STORED)
    assert loss == pytest.approx(stored[f"{case}/loss"], rel=1e-5)
    np.testing.assert_allclose(slopes, stored[f"{case}/gradient"], atol=1e-5)


@pytest.mark.parametrize(
    "cases",
    [
        ["cross_entropy", "ppo", "wide_gspo"],
        pytest.param(torch_losses.CASES, marks=pytest.mark.slow),
    ],
)
def test_the_learner_takes_the_gradient_of_each_loss(served, client, cases):
    """As a custom loss does: by cross-entropy, with the negated slopes as weights."""
    shared = TEXT[: torch_losses.PROMPT + 1]
    texts = [[*shared, *tiny.ids(reply)] for reply in ("abc", "a b c d", "xyz..")] + [TEXT[::-1]]
    own = [expected(served, tokens) for tokens in texts]
    for name, options in map(torch_losses.CASES.get, cases):
        inputs = [torch_losses.inputs(name, row, seed) for seed, row in enumerate(own)]
        losses, slopes = zip(*map(TinkerLoss.of(name, options).evaluate, own, inputs), strict=True)
        data = [datum(tokens, **given) for tokens, given in zip(texts, inputs, strict=True)]
        linear = [datum(t, weights=(-s).tolist()) for t, s in zip(texts, slopes, strict=True)]
        passes = [verb(data, name, options) for verb in (client.forward, client.forward_backward)]
        direct = client.optim_step(STILL)
        for one in linear:
            client.forward_backward([one], "cross_entropy")
        norm = client.optim_step(STILL).result().metrics["grad_norm"]
        assert direct.result().metrics["grad_norm"] == pytest.approx(norm, rel=1e-3), name
        for future in passes:
            assert future.result().metrics["loss:sum"] == pytest.approx(sum(losses), rel=1e-3)
            np.testing.assert_allclose(np.hstack(outputs(future)), np.hstack(own), atol=2e-4)


def test_each_sampling_client_keeps_its_weights_while_training_goes_on(
    served, client, model, tmp_path, capsys, monkeypatch
):
    first_loss = train(client)
    unnamed = client.save_weights_and_get_sampling_client().result()
    path = client.save_weights_for_sampler("one").result().path
    follower = client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert train(client, 3) < first_loss - 5
    runs.command(capsys, "export", run_dir(served, client), tmp_path, "--step", 1)
    named = served.service.create_sampling_client(path).result()
    base = served.service.create_sampling_client(base_model=model).result()
    for sampler, folder in [
        (unnamed, tmp_path),
        (base, model),
        (named, tmp_path),
        (follower, tmp_path),
    ]:
        assert_samples_from(sampler, lambda tokens, folder=folder: expected(served, tokens, folder))

    whole = tinker.ModelInput.from_ints(TEXT)
    copy = pickle.loads(pickle.dumps(named))
    last = copy.compute_logprobs(whole, prompt_logprobs_last_n=3).result()
    assert last[:-3] == [None] * (len(TEXT) - 3)
    np.testing.assert_allclose(last[-3:], expected(served, TEXT, tmp_path)[-3:], atol=2e-4)

    client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert_samples_from(
        follower, lambda ids: outputs(client.forward([datum(ids)], "cross_entropy"))[0]
    )

    monkeypatch.setattr(clients, "KEPT_SNAPSHOTS", 1)
    train(client)
    dropped = client.save_weights_and_get_sampling_client().result()
    assert named.compute_logprobs(whole).result()[-3:] == pytest.approx(last[-3:], abs=1e-5)
    with pytest.raises(tinker.RequestFailedError, match="after 5 steps are no longer kept"):
        dropped.compute_logprobs(whole).result()


def test_sampling_parameters(served, client, model):
    sampler = served.service.create_sampling_client(base_model=model).result()

    def sample(count=1, **params):
        found = sampler.sample(PROMPT, count, tinker.SamplingParams(**{"seed": 3} | params))
        return [(one.tokens, one.stop_reason) for one in found.result().sequences]

    full = sample(8, stop=[], max_tokens=1000)
    assert {(len(tokens), finish) for tokens, finish in full} == {(CONTEXT - 4, "length")}
    plain = sample(8)
    assert "stop" in dict(map(reversed, plain))
    for (tokens, finish), (longer, _) in zip(plain, full, strict=True):
        assert tokens == longer[: len(tokens)]
        assert (finish == "stop") == (tokens[-1] in tiny.STOP_IDS)
    tokens = max((tokens for tokens, _ in plain), key=len)
    letter = next(token for token in tokens[2:] if token >= len(tiny.SPECIAL))
    cut = tokens[: tokens.index(letter) + 1], "stop"
    assert cut in sample(8, stop=[letter])
    assert cut in sample(8, stop=tiny.CHARACTERS[letter - len(tiny.SPECIAL)])
    assert sample(8, seed=4) != plain != sample(8, seed=None)
    greedy = sample(temperature=0, max_tokens=5)
    assert greedy == sample(top_k=1, max_tokens=5) == sample(top_p=1e-6, max_tokens=5)


def test_state_goes_on_in_a_new_client_which_ends_the_old_one(served, client):
    train(client, 2)
    path = client.save_state("two", user_metadata={"why": "test"}).result().path
    saved = logprobs(client)
    train(client)
    third = logprobs(client)

    resumed = served.service.create_training_client_from_state_with_optimizer(path).result()
    with pytest.raises(tinker.RequestFailedError, match=r"one is served at a time.*ended-at-3"):
        logprobs(client)
    train(resumed)
    np.testing.assert_allclose(logprobs(resumed), third, atol=1e-5)

    fresh = served.service.create_training_client_from_state(path).result()
    np.testing.assert_allclose(logprobs(fresh), saved, atol=1e-5)
    train(fresh)
    assert np.abs(logprobs(fresh) - third).max() > 0.01

    last, named = served.rest.list_checkpoints(client.model_id).result().checkpoints
    assert (named.tinker_path, named.user_metadata) == (path, {"why": "test"})
    assert served.rest.get_training_run_by_tinker_path(path).result().last_checkpoint == last
    assert served.rest.get_weights_info_by_tinker_path(path).result().lora_rank == 2
    served.rest.delete_checkpoint_from_tinker_path(path).result()
    assert not list(Path(run_dir(served, client)).glob("checkpoints/step-*2-*"))
    with pytest.raises(tinker.RequestFailedError, match="Nothing is saved as"):
        served.service.create_training_client_from_state(path).result()
    train(fresh)


def test_requests_apply_in_the_order_of_seq_id_and_a_retry_only_once(served, client, monkeypatch):
    monkeypatch.setattr(futures, "GAP_SECONDS", None)

    def result(promise):
        while (response := served.http.post("retrieve_future", json=promise)).status_code == 408:
            pass
        return response

    def step(seq_id, rate=0.0):
        body = {"model_id": client.model_id, "seq_id": seq_id}
        return served.http.post("optim_step", json=body | {"adam_params": {"learning_rate": rate}})

    def backward(seq_id):
        given = tinker.types.ForwardBackwardInput([datum()], "cross_entropy")
        request = tinker.types.ForwardBackwardRequest(given, client.model_id, seq_id)
        body = forward_backward_request_to_proto(request).SerializeToString()
        return served.http.post("forward_backward", content=body)

    def norm(response):
        return result({"request_id": response.json()["request_id"]}).json()["metrics"]["grad_norm"]

    backward(1)
    once = norm(step(2))
    stepped = step(5)
    for seq_id in (4, 3, 4, 3, 1):
        assert backward(seq_id).is_success
    assert norm(stepped) == norm(step(5)) == pytest.approx(2 * once, rel=1e-5)
    assert "Another request already has the id" in step(5, rate=1.0).json()["detail"]
    served.service.create_lora_training_client(served.experiment.name, rank=2).result()
    assert len(list(History.open(run_dir(served, client)).steps())) == 2


def test_a_lost_learner_ends_only_its_training_client_whoever_hears_of_it(served, client, model):
    def lose():
        trainer = served.state._open.trainer
        trainer._verbs.calls.fail(LearnerLostError("it was preempted", 0))
        return trainer

    base = served.service.create_sampling_client(base_model=model).result()
    assert_samples_from(base, lambda tokens: expected(served, tokens))
    # As when a sample is cancelled, and its shared task goes on.
    assert lose().background.logprobs([TEXT]).exception()
    with pytest.raises(tinker.RequestFailedError, match="The learner was lost"):
        logprobs(client)
    lose()
    assert_samples_from(base, lambda tokens: expected(served, tokens))
    lose()
    assert served.service.create_lora_training_client(model, rank=2).result().model_id


def test_what_is_not_served_is_refused_and_costs_nothing(served, client, model):
    count = len(TEXT) - 1
    ones, zeros = [1.0] * count, [0.0] * count
    for_rl = datum(logprobs=zeros, advantages=ones)
    image = tinker.ModelInput(
        chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)]
    )
    sampler = served.service.create_sampling_client(base_model=model).result()
    params = tinker.SamplingParams(max_tokens=1)
    backward, create = client.forward_backward, served.service.create_lora_training_client
    before = logprobs(client)
    client.save_state("taken").result()
    refused = {
        "Set loss_fn to one of": lambda: backward([for_rl], "stable_reinforce"),
        "has no option 'eps'": lambda: backward([for_rl], "ppo", {"eps": 0.1}),
        "do not enclose 1": lambda: backward([for_rl], "ppo", {"clip_high_threshold": 0.2}),
        "option beta of the loss dro": lambda: backward([for_rl], "dro"),
        "For ppo, give": lambda: backward([datum()], "ppo"),
        "Datum 1's weights has the shape": lambda: backward(
            [datum(), datum(weights=[1.0])], "cross_entropy"
        ),
        "Several targets": lambda: backward(
            [datum(target_tokens=[[9, 9]] * count, weights=[[1, 1]] * count)], "cross_entropy"
        ),
        "target 0 is not the next": lambda: backward(
            [datum(target_tokens=TEXT[:-1], weights=ones)], "cross_entropy"
        ),
        "not finite": lambda: backward([datum(weights=[np.nan] * count)], "cross_entropy"),
        "token id outside": lambda: backward([datum([9, 9, 64])], "cross_entropy"),
        "max_episode_tokens": lambda: backward([datum([9] * (CONTEXT + 1))], "cross_entropy"),
        "Only Adam": lambda: client.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "cannot name saved weights": lambda: client.save_state("../up"),
        "taken exists": lambda: client.save_state("taken"),
        "slicerl export": lambda: client.save_weights_external("out"),
        "image or audio": lambda: sampler.sample(image, 1, params),
        "temperature is -1": lambda: sampler.sample(
            PROMPT, 1, tinker.SamplingParams(temperature=-1)
        ),
        "with a reply of one token": lambda: sampler.sample(
            tinker.ModelInput.from_ints([9] * CONTEXT), 1, params
        ),
        "learning_rate is -1": lambda: client.optim_step(tinker.AdamParams(learning_rate=-1)),
        "topk_prompt_logprobs is not served": lambda: sampler.sample(
            PROMPT, 1, params, topk_prompt_logprobs=2
        ),
        "num_samples is 100000": lambda: sampler.sample(PROMPT, 100_000, params),
        "has only the model": lambda: create("Qwen/Qwen3-8B"),
        "rank is 0": lambda: create(model, rank=0),
        "Only LoRA with Adam": lambda: create(
            model, optimizer=tinker.types.DimuonOptimizerConfig()
        ),
        "no id of this server": lambda: served.service.create_sampling_client(
            "tinker://../weights/x"
        ),
        "does not serve GET /api/v1/checkpoints": served.rest.list_user_checkpoints,
    }
    for message, call in refused.items():
        with pytest.raises(tinker.TinkerError, match=message):
            call().result()
    assert not client.optim_step(FAST).result().metrics["updated"]
    np.testing.assert_array_equal(logprobs(client), before)

    padded = datum(target_tokens=[0, 0, *TEXT[3:]], weights=[0, 0, *ones[2:]])
    np.testing.assert_allclose(
        outputs(backward([padded], "cross_entropy"))[0], [0, 0, *before[2:]], atol=1e-5
    )


def test_keys_addresses_and_bodies(served, model, tmp_path, capsys):
    with pytest.raises(tinker.AuthenticationError):
        tinker.ServiceClient(base_url=served.url, api_key="tml-wrong").holder.close()
    assert served.http.get("healthz", headers={"Origin": "http://localhost"}).status_code == 403
    bodies = {b"x" * (2**24 + 1): 413, b"[" * 100_000: 400, b"{}": 400, b"\xff": 400}
    for route in ("asample", "forward_backward", "optim_step", "create_model"):
        for body, status in bodies.items():
            assert served.http.post(route, content=body).status_code == status
    serve = ["serve", "--tinker", *runs.flags(values(model, tmp_path)), "--port", 0]
    assert "Set an API key" in runs.command(capsys, *serve, "--host", "0.0.0.0", status=2)
    assert "begin with tml-" in runs.command(capsys, *serve, "--api-key", "other", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switches", "adapted"),
    [
        ({}, {"self_attn", "experts", "lm_head"}),
        ({"train_attn": False, "train_unembed": False}, {"experts"}),
    ],
)
def test_the_adapters_are_those_that_the_client_asks_for(switches, adapted, tmp_path, capsys):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe")
    with serving(values(model, tmp_path / "runs")) as served:
        client = served.service.create_lora_training_client(model, 3, seed=7, **switches).result()
        train(client, 2)
        trained = logprobs(client)
        sampler = client.save_weights_and_get_sampling_client().result()
        assert_samples_from(
            sampler, lambda ids: outputs(client.forward([datum(ids)], "cross_entropy"))[0]
        )
        for seed in (7, 8):
            again = served.service.create_lora_training_client(model, 3, seed, **switches).result()
            train(again, 2)
            assert np.allclose(logprobs(again), trained, atol=1e-5) == (seed == 7)
    runs.command(capsys, "export", run_dir(served, client), tmp_path / "out", "--adapter")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3, 32)
    parts = set(".".join(load_file(tmp_path / "out/adapter_model.safetensors")).split("."))
    assert parts & {"self_attn", "experts", "lm_head"} == adapted


@pytest.mark.slow
def test_the_command_serves_on_ray_and_its_paths_outlast_it(model, tmp_path):
    given = values(model, tmp_path, **{"cluster.mode": "local"})
    process = runs.start("serve", "--tinker", *runs.flags(given), "--port", 0)
    try:
        url = process.stdout.readline().split()[-1]
        assert (
            httpx.get(f"{url}/api/v1/healthz", headers={"Host": "example.com"}).status_code == 403
        )
        with tinker.ServiceClient(base_url=url, api_key=KEY) as service:
            lost = service.create_lora_training_client(model, rank=2).result()
            train(lost)
            path = lost.save_state("one").result().path
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "".join(child.cmdline()).startswith("ray::Host"):
                        child.kill()
            for _ in range(2):
                with pytest.raises(tinker.RequestFailedError, match="The learner was lost"):
                    logprobs(lost)
            client = service.create_training_client_from_state(path).result()
            train(client)
            trained = logprobs(client)
    finally:
        process.send_signal(signal.SIGTERM)
        _, err = runs.finish(process)
    assert "SIGTERM received" not in err

    whole = tinker.ModelInput.from_ints(TEXT)
    with serving(values(model, tmp_path)) as served:
        path = f"tinker://{client.model_id}/weights/ended-at-2"
        sampler = served.service.create_sampling_client(path).result()
        with tinker.ServiceClient(base_url=served.url, api_key=KEY) as other:
            other.create_lora_training_client(model, rank=4).result()
            with pytest.raises(tinker.RequestFailedError, match="another rank"):
                sampler.compute_logprobs(whole).result()
        np.testing.assert_allclose(sampler.compute_logprobs(whole).result()[1:], trained, atol=1e-4)


def test_attention_and_mlps_are_told_apart_where_both_are_named_mixer(tmp_path):
    model = tiny.make_model(tmp_path / "model", "nemotron_h")
    served = ServedExperiment({"model.name": model, "run_dir": str(tmp_path / "runs")})

    def adapted(**parts):
        lora = tinker.types.LoraConfig(rank=1, train_unembed=False, **parts)
        return {pattern.split(".")[-2] for pattern in served._targets(lora)}

    assert adapted(train_mlp=False) == {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj"}
    assert adapted(train_attn=False) == {"up_proj", "down_proj"}
