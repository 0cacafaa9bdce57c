"""A small cache, few rows, priorities and shared prefixes."""

import pytest

from jaxllm import LLM
from tests.support import (
    COUNT,
    GPT2,
    assert_idle,
    drain,
    greedy,
    random_prompts,
    run,
    token_ids,
)


def test_a_prompt_larger_than_the_cache_fails_at_once_naming_the_capacity(dummy):
    small = {"block_size": 16, "num_gpu_blocks_override": 4}
    with pytest.raises(ValueError, match="holds 64 tokens"):
        dummy(max_model_len=128, **small)
    llm = dummy(max_model_len=None, **small)
    with pytest.raises(ValueError, match=r"length is 64 tokens\. The prompt has 100 tokens"):
        run(llm, list(range(100)), greedy(1))
    assert_idle(llm)


def test_running_out_of_pages_while_decoding_changes_no_token(llm):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 64}
    small = LLM(GPT2, dtype="float32", block_size=16, num_gpu_blocks_override=6, **sizes)
    prompts, params = random_prompts([20] * 4), greedy(40, ignore_eos=True)
    assert token_ids(run(small, prompts, params)) == token_ids(run(llm, prompts, params))
    assert small._core.scheduler.preemptions
    assert_idle(small)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, ["urgent", "casual"]),
        ({"scheduling_policy": "priority", "async_scheduling": False}, ["urgent", "casual"]),
        ({"scheduling_policy": "fcfs"}, ["casual", "urgent"]),
    ],
)
def test_an_urgent_request_overtakes_a_running_one_and_leaves_its_tokens_alone(
    dummy, caplog, options, order
):
    llm = dummy(max_num_seqs=1, **options)
    engine, long = llm.llm_engine, greedy(50, ignore_eos=True)
    expected = token_ids(run(llm, [7, 8, 9], long))
    engine.add_request("casual", [7, 8, 9], long, priority=10)
    for _ in range(5):
        engine.step()
    engine.add_request("urgent", [4], greedy(2), priority=0)
    finished = {output.request_id: output for output in drain(engine) if output.finished}
    assert list(finished) == order
    assert token_ids([finished["casual"]]) == expected
    assert ("Priorities are ignored" in caplog.text) == (order[0] == "casual")


def test_an_earlier_arrival_time_goes_first(dummy):
    engine = dummy(max_num_seqs=1).llm_engine
    for name, arrival in [("now", None), ("later", 20.0), ("earlier", 10.0)]:
        engine.add_request(name, [4], greedy(1), arrival)
    assert [output.request_id for output in drain(engine)] == ["earlier", "later", "now"]


def test_a_prefix_is_reused_under_the_same_salt_until_the_cache_is_reset(llm):
    def cached(salt=None, **options):
        prompt = {"prompt": COUNT * 6, "cache_salt": salt}  # 36 tokens.
        return run(llm, prompt, greedy(1, **options))[0].num_cached_tokens

    assert llm.reset_prefix_cache()
    assert [cached(), cached(), cached("a"), cached("a"), cached("b")] == [0, 32, 0, 32, 0]
    assert cached(skip_reading_prefix_cache=True) == 0
    assert llm.reset_prefix_cache()
    assert cached() == 0


@pytest.mark.usefixtures("no_drafts")
def test_resetting_the_cache_under_a_running_request_needs_consent_and_keeps_its_tokens(tiny):
    engine, params = tiny.llm_engine, greedy(12, ignore_eos=True)
    expected = token_ids(run(tiny, [3] * 20, params))
    engine.add_request("running", [3] * 20, params)
    for _ in range(4):
        engine.step()
    assert not engine.reset_prefix_cache()
    assert engine.reset_prefix_cache(reset_running_requests=True)
    assert token_ids(drain(engine)[-1:]) == expected
