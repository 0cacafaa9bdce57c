"""`LLMEngine`, driven step by step."""

import inspect

import pytest

from jaxllm import EngineArgs, LLMEngine
from jaxllm.v1.engine import EngineCoreRequest
from tests.support import COUNT, COUNT_TEXT, drain, greedy, random_prompts, run, token_ids


def test_add_request_has_vllms_parameters_in_order():
    _, *parameters, newer = inspect.signature(LLMEngine.add_request).parameters.values()
    required = inspect.Parameter.empty
    assert [(p.name, p.default) for p in parameters] == [
        *[("request_id", required), ("prompt", required), ("params", required)],
        *[("arrival_time", None), ("lora_request", None), ("tokenization_kwargs", None)],
        *[("trace_headers", None), ("priority", 0), ("prompt_text", None)],
    ]
    assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert (newer.name, newer.kind) == ("session_id", inspect.Parameter.KEYWORD_ONLY)


def test_requests_added_between_steps_equal_one_batch(tiny, dummy_folder):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256}
    args = EngineArgs(
        model=dummy_folder, dtype="float32", load_format="dummy", skip_tokenizer_init=True, **sizes
    )
    engine, outputs = LLMEngine.from_engine_args(args), []
    assert engine.step() == []
    prompts, params = random_prompts([40, 3, 17, 1]), greedy(6, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        assert engine.add_request(str(index), prompt, params) is None
        outputs += engine.step()
    assert engine.get_num_unfinished_requests() == 4
    finished = sorted(
        (o for o in outputs + drain(engine) if o.finished), key=lambda o: o.request_id
    )
    assert token_ids(finished) == token_ids(run(tiny, prompts, params))


def test_a_preprocessed_request_runs_with_its_own_params_and_the_given_text(llm):
    ids = llm.get_tokenizer().encode(COUNT)
    request = EngineCoreRequest(request_id="a", prompt_token_ids=ids, sampling_params=greedy(8))
    llm.llm_engine.add_request("a", request, greedy(1), prompt_text="as typed")
    last = drain(llm.llm_engine)[-1]
    assert (last.request_id, last.prompt, last.outputs[0].text) == ("a", "as typed", COUNT_TEXT)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt_token_ids": [512]}, "512 is outside the vocabulary"),
        ({"prompt_token_ids": []}, "empty"),
        ({"request_id": "b"}, "request_id must equal"),
        ({"mm_features": ["image"]}, "mm_features"),
    ],
)
def test_a_preprocessed_request_is_still_checked(tiny, fields, message):
    request = EngineCoreRequest(**{"request_id": "a", "prompt_token_ids": [1]} | fields)
    with pytest.raises(ValueError, match=message):
        tiny.llm_engine.add_request("a", request, greedy(1))


def test_a_request_keeps_copies_of_its_prompt_and_params(llm):
    prompt, params = llm.get_tokenizer().encode(COUNT), greedy(8, stop=["zzzz"])
    llm.llm_engine.add_request("a", prompt, params)
    prompt[-1], params.max_tokens, params.stop[0] = 0, 1, "five"
    assert drain(llm.llm_engine)[-1].outputs[0].text == COUNT_TEXT


def test_changing_an_output_does_not_change_the_next(tiny):
    engine = tiny.llm_engine
    engine.add_request("a", [1, 2, 3], greedy(4, ignore_eos=True))
    while not (outputs := engine.step()):
        pass
    outputs[0].outputs[0].token_ids.clear()
    assert len(drain(engine)[-1].outputs[0].token_ids) == 4


@pytest.mark.parametrize("steps", [0, 1, 2, 4])
@pytest.mark.parametrize("ids", ["gone", ["gone", "unknown"]])
@pytest.mark.usefixtures("no_drafts")
def test_an_aborted_request_says_no_more_and_frees_its_id(tiny, steps, ids):
    engine, params = tiny.llm_engine, greedy(8, ignore_eos=True)
    expected = token_ids(run(tiny, [[5, 6], [7]], params))
    engine.add_request("kept", [5, 6], params)
    engine.add_request("gone", [9] * 40, params)
    for _ in range(steps):
        engine.step()
    engine.abort_request(ids)
    assert engine.get_num_unfinished_requests() == 1
    engine.add_request("gone", [7], params)
    outputs = drain(engine)
    assert all(output.prompt_token_ids in ([5, 6], [7]) for output in outputs)
    finished = {output.request_id: output for output in outputs if output.finished}
    assert token_ids([finished["kept"], finished["gone"]]) == expected


def test_an_id_is_refused_while_it_is_active(tiny):
    engine = tiny.llm_engine
    for prompt in ([1], [2]):
        engine.add_request("a", prompt, greedy(1))
        with pytest.raises(ValueError, match="'a' is in use"):
            engine.add_request("a", [3], greedy(1))
        assert [output.prompt_token_ids for output in drain(engine)] == [prompt]


def test_an_id_must_be_a_string(tiny):
    with pytest.raises(TypeError, match="request_id must be a string"):
        tiny.llm_engine.add_request(1, [1], greedy(1))
