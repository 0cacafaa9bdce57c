"""OpenAI's own client gets from the server what the offline calls give."""

import dataclasses
import json
import re

import numpy as np
import openai
import pydantic
import pytest

from benchmarks.lora import random_adapter
from jaxllm import LLM, SamplingParams
from jaxllm.server import serve
from tests.replies import support as families
from tests.server.support import client_of
from tests.support import SMOL, assert_idle, greedy, run

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOL, "temperature": 0}


@pytest.fixture(scope="module")
def client(smol):
    with serve(smol, port=0) as server:
        yield client_of(server)
    assert_idle(smol)


def test_chat_whole_and_streamed_with_logprobs(client, smol):
    options = {"messages": QUESTION, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**GREEDY, **options)
    [output] = smol.chat(QUESTION, greedy(12, logprobs=2), use_tqdm=False)
    [choice], [sample] = whole.choices, output.outputs
    assert choice.message.content == sample.text and "Paris" in sample.text
    wanted = [
        position[t].logprob for t, position in zip(sample.token_ids, sample.logprobs, strict=True)
    ]
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(wanted, abs=1e-4)
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    assert whole.usage.total_tokens == len(output.prompt_token_ids) + len(wanted)
    usage = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**GREEDY, **options, **usage) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        final = stream.current_completion_snapshot
    assert "".join(deltas) == sample.text and final.usage.total_tokens == whole.usage.total_tokens
    assert final.choices[0].finish_reason == choice.finish_reason == sample.finish_reason
    scores = [each.logprob for each in final.choices[0].logprobs.content]
    assert scores == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_of_several_prompts_and_samples(client, smol, stream):
    prompts, options = ["One, two,", "Once upon"], {"n": 2, "seed": 3, "max_tokens": 9, "stop": "."}
    found = client.completions.create(model=SMOL, prompt=prompts, stream=stream, **options)
    texts, reasons = [""] * 4, [None] * 4
    for choice in (c for each in (found if stream else [found]) for c in each.choices):
        texts[choice.index] += choice.text
        reasons[choice.index] = choice.finish_reason
    params = smol.get_default_sampling_params()
    vars(params).update(options)
    samples = [sample for output in run(smol, prompts, params) for sample in output.outputs]
    assert (texts, reasons) == ([s.text for s in samples], [s.finish_reason for s in samples])


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (2, False), (2, True), (0, True)])
def test_echo_scores_the_prompt(client, smol, max_tokens, stream):
    text = "The capital of France is Paris"
    ids = smol.get_tokenizer().encode(text)
    options = {"max_tokens": max_tokens, "echo": True, "logprobs": 1, "stream": stream}
    found = client.completions.create(**GREEDY, prompt=ids, **options)
    choices = [each.choices[0] for each in (found if stream else [found])]
    scores, tokens, offsets = (
        [value for choice in choices for value in getattr(choice.logprobs, name)]
        for name in ("token_logprobs", "tokens", "text_offset")
    )
    whole = "".join(choice.text for choice in choices)
    [wanted] = smol.loglikelihood([(ids[:1], ids[1:])], use_tqdm=False)
    assert scores[0] is None and len(scores) == len(ids) + max_tokens
    assert scores[1 : len(ids)] == pytest.approx(wanted.token_logprobs, abs=1e-4)
    assert whole.startswith(text) and whole == "".join(tokens)
    assert all(whole.startswith(token, at) for token, at in zip(tokens, offsets, strict=True))


def test_response_format_and_a_tool_for_a_model_that_has_no_format(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        is_capital: bool

    parsed = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=City)
    assert isinstance(parsed.choices[0].message.parsed, City)
    tools = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": "required"}
    [choice] = client.chat.completions.parse(**GREEDY, messages=QUESTION, **tools).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, City)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings(client, smol, encoding):
    texts = ["A river", "Two lakes"]
    found = client.embeddings.create(model=SMOL, input=texts, **encoding)
    wanted = [output.outputs.embedding for output in smol.embed(texts, use_tqdm=False)]
    np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "parameter"),
    [
        ({"model": "gpt-4o"}, openai.NotFoundError, "model"),
        ({"top_p": 2}, openai.BadRequestError, "top_p"),
        ({"top_p": 2, "stream": True}, openai.BadRequestError, "top_p"),
        ({"max_completion_tokens": 0}, openai.BadRequestError, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, openai.BadRequestError, "top_logprobs"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        ({"tool_choice": "required"}, openai.BadRequestError, "tools"),
        ({"extra_body": {"temprature": 1}}, openai.BadRequestError, "temprature"),
    ],
)
def test_errors(client, options, error, parameter):
    with pytest.raises(error) as raised:
        client.chat.completions.create(**GREEDY | {"messages": QUESTION} | options)
    assert raised.value.param == parameter and parameter in raised.value.body["message"]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_an_agents_turn_with_reasoning_and_calls(name, tmp_path):
    words = families.FAMILIES[name]
    script = families.scripted(families.build(name, tmp_path), words.thought + "So." + words.calls)
    llm = families.build(name, tmp_path, logits_processors=[script], served_model_name="m")
    options = {"model": "m", "messages": families.USER, "tools": families.TOOLS}
    with serve(llm, port=0) as server:
        chat = client_of(server).chat.completions
        with chat.stream(**options) as stream:
            streamed = stream.until_done().current_completion_snapshot
        for [choice] in chat.create(**options).choices, streamed.choices:
            message = choice.message
            calls = [
                (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls
            ]
            assert (message.reasoning, message.content, calls) == ("Hm, so.", "So.", families.CALLS)
            assert choice.finish_reason == "tool_calls"
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "mild"}
        options["messages"] = [*families.USER, chat.create(**options).choices[0].message, result]
        extra = {"return_token_ids": True, "thinking_token_budget": 0}
        second = chat.create(**options, max_tokens=40, extra_body=extra)
    prompt = llm.get_tokenizer().decode(second.prompt_token_ids)
    assert re.search("Hm, so.So.*São Paulo 12.*</s>mild", prompt, re.DOTALL)
    assert not hasattr(second.choices[0].message, "reasoning")


def test_adapters_are_models_which_are_all_kept_and_can_be_replaced(dummy_folder):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 64}
    options |= {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 1}
    llm = LLM(dummy_folder, served_model_name=["base", "b"], **options)
    first, second, trained = (random_adapter(llm, number) for number in (1, 2, 3))
    params = SamplingParams(temperature=0, logprobs=0)
    outputs = run(llm, [[5, 6]] * 4, params, lora_request=[None, first, second, trained])
    wanted = [output.outputs[0].cumulative_logprob for output in outputs]
    assert np.diff(sorted(wanted)).min() > 1e-3

    def total(name):
        found = client.completions.create(model=name, prompt=[5, 6], temperature=0, logprobs=0)
        return sum(found.choices[0].logprobs.token_logprobs)

    with serve(llm, port=0, adapters=[first, second]) as server:
        client = client_of(server)
        parents = {model.id: model.parent for model in client.models.list()}
        assert parents == {"base": None, "b": None, "1": "base", "2": "base"}
        assert client.models.retrieve("1").parent == "base"
        llm.llm_engine.add_lora(trained)  # This would evict any adapter that is not served.
        totals = [total(name) for name in ("b", "1", "2")]
        llm.llm_engine.add_lora(dataclasses.replace(trained, lora_int_id=1, load_inplace=True))
        assert [*totals, total("1")] == pytest.approx(wanted, abs=1e-4)
        llm.llm_engine.remove_lora(2)
        with pytest.raises(openai.NotFoundError, match="was removed"):
            total("2")


def test_a_chat_stream_has_the_calls_of_the_whole_reply_with_their_ids(agent_server):
    options = {"model": "m", "messages": families.USER, "tools": families.TOOLS, "n": 2}
    chat = client_of(agent_server).chat.completions
    choices = [chunk.choices[0] for chunk in chat.create(**options, stream=True)]
    for whole in chat.create(**options).choices:
        own = [choice for choice in choices if choice.index == whole.index]
        calls = [call.to_dict() for choice in own for call in choice.delta.tool_calls or ()]
        wanted = enumerate(whole.message.tool_calls)
        assert calls == [call.to_dict() | {"index": n} for n, call in wanted] and len(calls) == 2
        assert [c.finish_reason for c in own if c.finish_reason] == ["tool_calls"]
