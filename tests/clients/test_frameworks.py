"""The stock LiteLLM, LangChain, mini-swe-agent and OpenHands SDK, from the group `clients`.

    uv run --isolated --no-default-groups --group clients pytest -m slow tests/clients

Each is imported inside its test, once `conftest.py` has turned off its outside calls.
"""

import importlib.util

import pydantic
import pytest
import yaml

from tests.chat.families import TOOLS
from tests.clients.episodes import ADDING, SUM, add, call_of, check_client, play

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openhands"), reason="needs the group clients"),
]


def base_of(url, name):
    return url.removesuffix("/v1") if name.startswith("anthropic") else url


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["openai/any", "openai/responses/any", "anthropic/any"])
def test_litellm(qwen, name, stream):
    import litellm

    def agent(url):
        messages = [{"role": "user", "content": "1 + 2?"}]
        while True:
            response = litellm.completion(
                name, messages, tools=TOOLS, api_base=base_of(url, name), stream=stream
            )
            response = litellm.stream_chunk_builder(list(response)) if stream else response
            reply = response.choices[0].message
            if not reply.tool_calls:
                return reply.content
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": SUM}
            messages += [reply, result]

    def is_overflow(error):
        return isinstance(error, litellm.ContextWindowExceededError)

    assert check_client(qwen, agent, ADDING, is_overflow) == "3"


def langchain_model(url, api, **options):
    from langchain.chat_models import init_chat_model

    name = "anthropic:any" if api == "messages" else "openai:any"
    options |= {"use_responses_api": True} if api == "responses" else {}
    return init_chat_model(name, base_url=base_of(url, name), **options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(qwen, api, streaming):
    from langchain.agents import create_agent
    from langchain_core.exceptions import ContextOverflowError

    def agent(url):
        adder = create_agent(langchain_model(url, api, streaming=streaming), [add])
        return adder.invoke({"messages": "1 + 2?"})["messages"][-1].text

    def is_overflow(error):
        return isinstance(error, ContextOverflowError)

    assert check_client(qwen, agent, ADDING, is_overflow) == "3"


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain_s_structured_output(qwen, api):
    class Answer(pydantic.BaseModel):
        total: int

    def agent(url):
        model = langchain_model(url, api).with_structured_output(Answer, method="json_schema")
        return model.invoke("1 + 2?")

    assert play(qwen, agent, ['"total": 3}']).returned == Answer(total=3)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [("openai/any", "litellm"), ("openai/any", "litellm_response"), ("anthropic/any", "litellm")],
)
def test_mini_swe_agent(qwen, tmp_path, name, model_class):
    import litellm
    import minisweagent
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    def agent(url):
        stock = yaml.safe_load((minisweagent.package_dir / "config/mini.yaml").read_text())
        stock["model"]["model_kwargs"]["api_base"] = base_of(url, name)
        model = get_model(name, stock["model"] | {"model_class": model_class})
        shell = LocalEnvironment(cwd=str(tmp_path), **stock["environment"])
        return DefaultAgent(model, shell, **stock["agent"]).run("1 + 2?")["exit_status"]

    def is_overflow(error):
        return isinstance(error, litellm.ContextWindowExceededError)

    (tmp_path / "sum").write_text(SUM)
    commands = ("cat sum", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script = [call_of("bash", command=command) for command in commands]
    assert check_client(qwen, agent, script, is_overflow) == "Submitted"


def openhands_agent(name, folder, *, condenses=False):
    from openhands import sdk

    def agent(url):
        llm = sdk.LLM(model=name, base_url=base_of(url, name), api_key="any")
        summariser = llm.model_copy(update={"usage_id": "condenser"})
        condenser = sdk.LLMSummarizingCondenser(llm=summariser) if condenses else None
        adder = sdk.Agent(llm=llm, tools=[sdk.Tool(name="add")], condenser=condenser)
        conversation = sdk.Conversation(adder, workspace=str(folder), visualizer=None)
        try:
            conversation.send_message("1 + 2?")
            conversation.run()
            return conversation.state.execution_status.value
        finally:
            conversation.close()

    return agent


@pytest.fixture
def openhands_tool():
    """OpenHands knows a tool by its class, which must not be local to a function."""
    importlib.import_module("tests.clients.openhands_tool")


@pytest.mark.usefixtures("openhands_tool")
@pytest.mark.parametrize("name", ["openai/any", "openai/gpt-5", "anthropic/claude-sonnet-4-5"])
def test_openhands(qwen, tmp_path, name):
    """It picks the API, and the fields that it sends, by the model's name."""
    from openhands.sdk.llm.exceptions import LLMContextWindowExceedError

    def is_overflow(error):
        return isinstance(error.__cause__, LLMContextWindowExceedError)

    assert check_client(qwen, openhands_agent(name, tmp_path), ADDING, is_overflow) == "finished"


@pytest.mark.usefixtures("openhands_tool")
def test_openhands_with_a_condenser_also_ends_at_a_limit_of_turns(qwen, tmp_path):
    agent = openhands_agent("openai/any", tmp_path, condenses=True)
    played = play(qwen, agent, ADDING, {"sampling.max_turns": 1})
    assert (played.episode.finish, played.episode.reward) == ("turn_limit", -1)
    assert played.requests < 10
