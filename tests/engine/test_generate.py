"""`LLM.generate`: its prompts, its results and its progress bar."""

import functools
import io
import re

import numpy as np
import pytest
from tqdm import tqdm

from jaxllm import SamplingParams, TextPrompt, TokensPrompt
from jaxllm.sampling_params import RequestOutputKind
from tests.support import COUNT, COUNT_IDS, COUNT_TEXT, drain, greedy, run

IDS = [3198, 11, 734, 11, 1115, 11]  # COUNT's.


@pytest.mark.parametrize(
    ("prompt", "echo"),
    [
        (COUNT, COUNT),
        ([COUNT], COUNT),
        ((COUNT,), COUNT),
        (np.array([COUNT]), COUNT),
        (TextPrompt(prompt=COUNT), COUNT),
        ({"prompt": COUNT, "multi_modal_data": None}, COUNT),
        (IDS, None),
        ([IDS], None),
        (np.array(IDS), None),
        (np.array([IDS], np.uint16), None),
        ([np.array(IDS)], None),
        ([TokensPrompt(prompt_token_ids=IDS)], None),
        (TokensPrompt(prompt_token_ids=IDS, prompt="only echoed"), "only echoed"),
    ],
)
def test_every_form_of_a_prompt_gives_the_same_output(llm, prompt, echo):
    [output] = run(llm, prompt, greedy(2))
    assert (output.prompt, output.prompt_token_ids, output.finished) == (echo, IDS, True)
    assert (output.outputs[0].text, output.outputs[0].token_ids) == (" four,", COUNT_IDS[:2])


def test_the_older_keyword_for_token_ids(llm):
    [output] = llm.generate(prompt_token_ids=[IDS], sampling_params=greedy(8), use_tqdm=False)
    assert output.outputs[0].text == COUNT_TEXT


def test_request_ids_come_from_the_request_counter(tiny):
    taken = next(tiny.request_counter)
    ids = [output.request_id for output in run(tiny, [[1], [2]], greedy(1))]
    assert ids == [str(taken + 1), str(taken + 2)]


def test_no_prompts_give_no_outputs(tiny):
    assert run(tiny, [], greedy(1)) == []


def test_sampled_text_is_the_decoding_of_its_tokens(llm):
    prompts = ["Tomorrow the river", "A recipe for soup:", "Why do cats"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=10))
    assert [output.prompt for output in outputs] == prompts
    for output in outputs:
        [sample] = output.outputs
        assert sample.text == llm.get_tokenizer().decode(sample.token_ids, skip_special_tokens=True)


def test_each_prompt_has_its_own_params_and_results_keep_the_input_order(tiny):
    lengths = [9, 1, 5, 2, 7, 3, 8, 4, 6, 10, 1, 2]
    prompts = [[index] for index in range(12)]
    params = [SamplingParams(temperature=n / 10, max_tokens=n, ignore_eos=True) for n in lengths]
    outputs = run(tiny, prompts, params, priority=list(range(12, 0, -1)), lora_request=[None] * 12)
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths


def test_the_callers_params_are_left_alone(tiny):
    params = greedy(3, output_kind=RequestOutputKind.DELTA, ignore_eos=True, stop_token_ids=[0])
    before = params.clone()
    [output] = run(tiny, [1], params)
    assert params == before
    assert len(output.outputs[0].token_ids) == 3


def test_ids_count_up_and_requests_of_the_engine_wait_for_its_next_step(dummy):
    llm = dummy()
    engine = llm.llm_engine
    engine.add_request("1", [9], greedy(2, ignore_eos=True))
    outputs = run(llm, [[1], [2]], greedy(6, ignore_eos=True)) + run(llm, [3], greedy(1))
    assert [output.request_id for output in outputs] == ["0", "2", "3"]
    assert engine.get_num_unfinished_requests() == 1
    with pytest.raises(ValueError, match="'1' is in use"):
        engine.add_request("1", [9], greedy(1))
    assert [(o.request_id, o.finished) for o in drain(engine)] == [("1", False), ("1", True)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": -1}, slice(-255, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncation": True, "max_length": 4}, slice(-4, None)),
    ],
)
def test_truncation(tiny, options, kept):
    prompt = list(range(300))
    [output] = run(tiny, prompt, greedy(1), tokenization_kwargs=options)
    assert output.prompt_token_ids == prompt[kept]


def test_the_older_spelling_of_truncation(tiny):
    assert run(tiny, [1, 2, 3], greedy(1, truncate_prompt_tokens=2))[0].prompt_token_ids == [2, 3]


def test_the_bar_counts_prompts_and_shows_token_rates_unless_it_is_off(tiny, capsys):
    tiny.generate([[1], [2], [3]], SamplingParams(n=2, max_tokens=3))
    shown = capsys.readouterr()
    assert re.search(r"3/3 .*input: [\d,]+ toks/s, output: [\d,]+ toks/s", shown.err)
    assert shown.out == ""
    run(tiny, [1], greedy(1))
    assert capsys.readouterr() == ("", "")


def test_a_factory_makes_the_bar(tiny):
    file = io.StringIO()
    tiny.generate([[1], [2]], greedy(1), use_tqdm=functools.partial(tqdm, file=file))
    assert "2/2" in file.getvalue()
