"""What a seed fixes, and what it leaves free."""

import contextlib

from jaxllm import LLM, SamplingParams
from tests.support import GPT2, drain, random_prompts, run, token_ids


def sampled(seed=None, **options):
    return SamplingParams(temperature=1, seed=seed, ignore_eos=True, **options)


def test_a_seed_gives_the_same_tokens_in_any_batch_and_under_any_engine_seed(llm):
    serial = LLM(GPT2, dtype="float32", max_num_seqs=1, max_model_len=64, seed=99)
    [alone] = token_ids(run(llm, "Hello", sampled(7)))
    prompts = random_prompts([3, 9, 1, 20, 5, 2, 7])
    prompts.insert(3, "Hello")
    params = [sampled(7) if prompt == "Hello" else sampled(top_k=5) for prompt in prompts]
    assert token_ids(run(llm, prompts, params))[3] == alone
    assert token_ids(run(serial, ["Hello"], sampled(7))) == [alone]

    params = [sampled(1), sampled(1), sampled(2)]
    first, again, other = token_ids(run(llm, ["Hello"] * 3, params))
    assert first == again != other
    assert token_ids(run(serial, ["Hello"] * 3, params)) == [first, again, other]


def test_neighbouring_seeds_share_no_sample(tiny):
    outputs = run(tiny, [[1]] * 3, [sampled(seed, n=3) for seed in range(3)])
    assert len({tuple(s.token_ids) for output in outputs for s in output.outputs}) == 9


def test_unseeded_requests_all_differ(tiny):
    outputs = run(tiny, [[1]] * 2, sampled()) + run(tiny, [[1]] * 2, sampled(-1))
    assert len(set(map(tuple, token_ids(outputs)))) == 4


def test_the_engine_seed_fixes_unseeded_requests_whatever_failed_before(dummy):
    def tokens(*failures):
        llm = dummy(seed=3)
        llm.llm_engine.add_request("taken", [1], sampled())
        for failure in failures:
            with contextlib.suppress(ValueError):
                failure(llm)
        drain(llm.llm_engine)
        return token_ids(run(llm, [1], sampled()))

    assert tokens() == tokens(
        lambda llm: run(llm, [[1], []], sampled()),
        lambda llm: llm.llm_engine.add_request("taken", [1], sampled()),
    )
