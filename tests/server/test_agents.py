"""openai-agents, as it comes, finishes a tool loop."""

import asyncio

import pydantic
import pytest


def test_an_agent_calls_its_tools_and_answers_whole_and_streamed(agent_server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # It would upload its traces.
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agent_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents, called = pytest.importorskip("agents"), []

    class Answer(pydantic.BaseModel):
        answer: str

    @agents.function_tool
    def get_weather(city: str, days: int) -> str:
        """Tells the weather."""
        called.append((city, days))
        return "~mild"

    @agents.function_tool
    def now() -> str:
        called.append("now")
        return "noon"

    tools = [get_weather, now]
    agent = agents.Agent("A", instructions="Help.", model="m", tools=tools)

    async def run():  # The package keeps one HTTP client, which belongs to one event loop.
        whole = await agents.Runner.run(agent, "Weather?")
        streamed = agents.Runner.run_streamed(agent, "Weather?")
        async for _ in streamed.stream_events():
            pass
        return whole, streamed, await agents.Runner.run(agent.clone(output_type=Answer), "~")

    *results, typed = asyncio.run(run())
    assert typed.final_output == Answer(answer="mild")
    for result in results:
        assert result.final_output == '{"answer": "mild"}'
        assert [each.response_id[:5] for each in result.raw_responses] == ["resp_"] * 2
    assert sorted(called, key=str) == [("São Paulo 12", 3)] * 2 + ["now"] * 2
