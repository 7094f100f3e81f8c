"""The stock `openai-agents` and `anthropic`, which the default dependencies bring."""

import pydantic
import pytest

from tests.clients.episodes import ADDING, add, check_client, play

agents = pytest.importorskip("agents")
anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")


def openai_agent(is_streamed=False, is_chained=False, use_responses=None, **options):
    async def agent(url):
        adder = agents.Agent("adder", instructions="Add.", tools=[agents.function_tool(add)])
        async with openai.AsyncOpenAI(base_url=url) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            run = {"run_config": config, "auto_previous_response_id": is_chained}
            if not is_streamed:
                return (
                    await agents.Runner.run(adder.clone(**options), "1 + 2?", **run)
                ).final_output
            result = agents.Runner.run_streamed(adder, "1 + 2?", **run)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return agent


@pytest.mark.parametrize(
    "how",
    [
        pytest.param({}, id="whole"),
        pytest.param({"is_streamed": True}, id="streamed", marks=pytest.mark.slow),
        pytest.param({"is_chained": True}, id="chained", marks=pytest.mark.slow),
        pytest.param({"use_responses": False}, id="chat", marks=pytest.mark.slow),
    ],
)
def test_openai_agents(qwen, how):
    def is_overflow(error):
        return isinstance(error, openai.BadRequestError) and error.code == "context_length_exceeded"

    assert check_client(qwen, openai_agent(**how), ADDING, is_overflow) == "3"


def test_openai_agents_may_call_a_tool_before_its_typed_answer(qwen):
    class Answer(pydantic.BaseModel):
        total: int

    played = play(qwen, openai_agent(output_type=Answer), [ADDING[0], '{"total": 3}'])
    assert (played.returned, len(played.episode.traces)) == (Answer(total=3), 1)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_with_its_tool_runner(qwen, stream):
    def agent(url):
        with anthropic.Anthropic(base_url=url.removesuffix("/v1")) as client:
            runner = client.beta.messages.tool_runner(
                model="any",
                max_tokens=1024,
                tools=[anthropic.beta_tool(add)],
                messages=[{"role": "user", "content": "1 + 2?"}],
                stream=stream,
            )
            return runner.until_done().content[-1].text

    def is_overflow(error):
        is_bad_request = isinstance(error, anthropic.BadRequestError)
        return is_bad_request and "prompt is too long" in error.body["error"]["message"]

    assert check_client(qwen, agent, ADDING, is_overflow) == "3"
