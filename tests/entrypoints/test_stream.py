"""`stream`, `on_error` and `enqueue`."""

import itertools

import pytest

from jaxllm import PoolingParams, SamplingParams
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import RequestOutputKind
from tests.support import COUNT, COUNT_TEXT, drain, greedy, random_prompts, run, token_ids

FINAL = {"output_kind": RequestOutputKind.FINAL_ONLY}


def test_it_gives_what_generate_gives_in_the_order_of_finishing(tiny):
    prompts, lengths = random_prompts([5, 40, 9] * 20), [30, 2, 11, 1] * 15
    outputs = list(tiny.stream(iter(prompts), (greedy(n, **FINAL) for n in lengths)))
    assert outputs[0].prompt_index != 0
    outputs.sort(key=lambda output: output.prompt_index)
    assert token_ids(outputs) == token_ids(run(tiny, prompts, list(map(greedy, lengths))))


def test_an_endless_iterable_is_read_lazily_and_closing_withdraws(tiny):
    read = itertools.count()
    stream = tiny.stream(([n % 500] for n in read), greedy(4, **FINAL))
    assert len(list(itertools.islice(stream, 50))) == 50
    assert next(read) <= 50 + 3 * 8
    stream.close()
    assert not tiny.llm_engine.has_unfinished_requests()


@pytest.mark.usefixtures("no_drafts")
def test_text_arrives_token_by_token(llm):
    deltas = llm.stream(COUNT, greedy(8, output_kind=RequestOutputKind.DELTA))
    pieces = [delta.outputs[0].text for delta in deltas]
    assert len(pieces) == 8 and "".join(pieces) == COUNT_TEXT
    assert [o.finished for o in llm.stream([COUNT], greedy(3))] == [False, False, True]


def test_other_callers_take_none_of_its_outputs(tiny):
    stream = tiny.stream([[1], [2], [3]], [greedy(n, **FINAL) for n in (1, 9, 30)])
    assert next(stream).prompt_index == 0
    assert len(run(tiny, [4], greedy(12))) == 1
    assert drain(tiny.llm_engine) == []
    assert [len(ids) for ids in token_ids(stream)] == [9, 30]


def test_a_stream_may_be_collected_in_the_middle_of_a_step(tiny, monkeypatch):
    expected, streams = token_ids(run(tiny, [[4]], greedy(9))), [tiny.stream([[1]], greedy(200))]
    next(streams[0])
    submit = ModelRunner.execute_model
    monkeypatch.setattr(
        ModelRunner, "execute_model", lambda *args: streams.clear() or submit(*args)
    )
    assert token_ids(run(tiny, [[4]], greedy(9))) == expected
    assert not tiny.llm_engine.has_unfinished_requests()


def broken():
    yield from ([1], [2])
    raise OSError("disk")


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (lambda: [[1], [2], [], [3]], greedy(5, **FINAL), "index 2: .*empty"),
        (broken, greedy(5, **FINAL), "disk"),
        (lambda: iter([[1], [2], [3]]), [greedy(5, **FINAL)] * 2, "2 entries for more prompts"),
    ],
)
def test_an_error_comes_after_the_outputs_of_the_prompts_before_it(tiny, prompts, params, cause):
    outputs = []
    with pytest.raises((ValueError, OSError), match=cause):
        outputs.extend(tiny.stream(prompts(), params))
    assert sorted(output.prompt_token_ids for output in outputs) == [[1], [2]]


def test_it_pools_and_skips(tiny):
    outputs = {o.prompt_index: o for o in tiny.stream([[], [1]], PoolingParams(), on_error="skip")}
    assert "empty" in outputs[0].error and outputs[1].outputs.data.shape == (64,)


def test_bad_prompts_are_skipped_in_place(tiny, caplog):
    prompts = [[1], [1] * 300, None, [2], [3], "text"]
    params = [greedy(3)] * 4 + [greedy(3, logprobs=99), greedy(3)]
    outputs = run(tiny, prompts, params, on_error="skip")
    assert token_ids(outputs[::3]) == token_ids(run(tiny, [[1], [2]], greedy(3)))
    for index, cause in {1: "300 tokens", 2: "NoneType", 4: "max_logprobs", 5: "tokenizer"}.items():
        output = outputs[index]
        assert f"index {index}" in output.error and cause in output.error
        assert output.finished and output.outputs[0].finish_reason == "error"
    assert "Skipped 4 bad prompts" in caplog.text
    outputs = run(tiny, [3, [1], {"prompt": "a"}], greedy(1), on_error="skip")
    assert [(bool(o.error), o.prompt) for o in outputs] == [
        (True, None),
        (False, None),
        (True, "a"),
    ]


def test_what_all_prompts_share_is_never_skipped(tiny):
    with pytest.raises(ValueError, match="max_logprobs"):
        run(tiny, [[1], [2]], SamplingParams(logprobs=99), on_error="skip")
    with pytest.raises(ValueError, match="priority must"):
        run(tiny, [[1], [2]], greedy(1), priority="high", on_error="skip")
    with pytest.raises(ValueError, match="on_error must"):
        tiny.stream([[1]], on_error="ignore")


def test_a_bad_conversation_is_skipped(llm):
    turns = [[{"role": "user"}], [{"role": "user", "content": COUNT}]]
    options = {"chat_template": "{{ messages[0].content }}", "use_tqdm": False}
    bad, good = llm.chat(turns, greedy(8), on_error="skip", **options)
    assert "Conversation at index 0" in bad.error and good.outputs[0].text == COUNT_TEXT


def test_enqueued_prompts_wait_to_be_collected(llm):
    names = llm.enqueue([COUNT] * 11, [greedy(8)] + [greedy(1)] * 10)
    turn = [{"role": "user", "content": COUNT}]
    names += llm.enqueue_chat(turn, greedy(8), chat_template="{{ messages[0].content }}")
    run(llm, "Meanwhile", greedy(3))
    outputs = llm.wait_for_completion(use_tqdm=False)
    assert [output.request_id for output in outputs] == names
    assert outputs[0].outputs[0].text == outputs[-1].outputs[0].text == COUNT_TEXT
