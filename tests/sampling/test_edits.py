"""Penalties, bad words, repetition detection and logits processors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import (
    BeamSearchParams,
    RepetitionDetectionParams,
    StructuredOutputsParams,
)
from tests.support import (
    COUNT,
    COUNT_IDS,
    compilations,
    greedy,
    random_prompts,
    reference_logits,
    run,
    token_ids,
)


def test_penalties_against_transformers_when_preempted(paired):
    (llm, model), rng = paired, np.random.default_rng(1)
    prompts, before = random_prompts(rng.integers(1, 60, 12)), llm._core.scheduler.preemptions
    values = rng.uniform([0.5, -0.3, -2], [2, 2, 2], (12, 3))
    values[::4], values[1, 1:] = (1, 0, 0), 0
    params = [
        greedy(40, repetition_penalty=r, frequency_penalty=f, presence_penalty=p, logit_bias={9: 4})
        for r, f, p in values
    ]
    outputs = token_ids(run(llm, prompts, params))
    for prompt, (repetition, frequency, presence), output in zip(
        prompts, values, outputs, strict=True
    ):
        rows = reference_logits(model, prompt + output)[len(prompt) - 1 : -1]
        for step, row in enumerate(rows):
            row[9] += 4
            for token in set(prompt + output[:step]):
                row[token] *= 1 / repetition if row[token] > 0 else repetition
            for token in set(output[:step]):
                row[token] -= frequency * output[:step].count(token) + presence
            assert row[output[step]] > row.max() - 1e-4
    assert llm._core.scheduler.preemptions > before


def test_a_penalty_in_generation_config_applies(dummy):
    llm = dummy(override_generation_config={"temperature": 0, "frequency_penalty": -2.0})
    [tokens] = token_ids(run(llm, [1], None))
    assert token_ids(run(llm, [1], greedy(16, frequency_penalty=-2.0))) == [tokens]
    assert token_ids(run(llm, [1], greedy(16))) != [tokens]


def test_a_bad_word_is_banned_after_a_space_too(gpt2):
    free, banned = token_ids(
        run(
            gpt2,
            ["It is"] * 2,
            [greedy(6, logit_bias={25291: 100}, bad_words=w) for w in ([], ["exaggerated"])],
        )
    )
    assert free == [25291] * 6 and 25291 not in banned


def test_only_the_last_token_of_a_bad_word_is_banned(gpt2):
    params = [greedy(5, bad_words=words) for words in (["four, five"], "three, four", [" four"])]
    late, in_prompt, first = token_ids(run(gpt2, [COUNT] * 3, params))
    assert late[:2] == COUNT_IDS[:2] and late[2] != COUNT_IDS[2]
    assert in_prompt == COUNT_IDS[:5]
    assert COUNT_IDS[0] not in first


def test_bad_words_that_leave_nothing_end_in_an_error(gpt2):
    params = greedy(5, allowed_token_ids=[1440], bad_words=["four four four"])
    failed, other = (o.outputs[0] for o in run(gpt2, [COUNT] * 2, [params, greedy(5)]))
    assert (failed.token_ids, failed.finish_reason) == ([1440] * 2, "error")
    assert "bad_words" in failed.stop_reason and other.token_ids == COUNT_IDS[:5]


def cycle(period, history, logits):
    return logits.at[(history.length - history.prompt_length) % period].add(1000)


@pytest.mark.parametrize(
    ("period", "sizes", "min_tokens", "length"),
    [
        (1, (1, 0), 0, 3),
        (3, (4, 2), 0, 9),
        (1, (2, 2), 0, 6),
        (3, (2, 1), 0, 20),
        (2, (2, 1), 11, 11),
    ],
)
def test_repetition_detection(paired, period, sizes, min_tokens, length):
    params = greedy(
        20,
        min_tokens=min_tokens,
        repetition_detection=RepetitionDetectionParams(*sizes, min_count=3),
        logits_processors=[jax.tree_util.Partial(cycle, period)],
    )
    [sample] = run(paired[0], [5], params)[0].outputs
    assert sample.token_ids == [n % period for n in range(length)]
    ending = ("length", None) if length == 20 else ("repetition", "repetition_detected")
    assert (sample.finish_reason, sample.stop_reason) == ending


@pytest.mark.parametrize("fields", [(2, 3, 2), (2, 1, 1), (-1, 0, 2)])
def test_repetition_settings_that_make_no_sense(fields):
    with pytest.raises(ValueError, match="must be an integer"):
        RepetitionDetectionParams(*fields)


def no_token_twice(history, logits):
    return logits.at[history.tokens].set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def test_a_processor_sees_its_own_tokens_and_spares_its_neighbours(paired):
    llm, model = paired
    prompts = random_prompts([40, 3, 55, 20, 61, 9], seed=2)
    params = [greedy(40, logits_processors=[no_token_twice] * (n != 2)) for n in range(6)]
    for number, output in enumerate(token_ids(run(llm, prompts, params))):
        tokens = prompts[number] + output
        for place, row in list(enumerate(reference_logits(model, tokens)[:-1], 1))[-40:]:
            row[tokens[: place * (number != 2)]] = -np.inf
            assert row[tokens[place]] > row.max() - 1e-4


def test_processors_run_in_order_and_cannot_lift_a_mask(dummy):
    @dataclasses.dataclass
    class Reverse:  # Unhashable.
        def __call__(self, history, logits):
            return logits[::-1]

    llm = dummy(logits_processors=[lambda _, logits: jnp.arange(512) * 1.0])
    params = [
        greedy(1),
        greedy(1, logits_processors=[Reverse()]),
        greedy(1, allowed_token_ids=[4, 7]),
    ]
    assert token_ids(run(llm, [[1]] * 3, params)) == [[511], [0], [7]]
    with pytest.raises(ValueError, match=r"logits_processors=.* Beam search"):
        llm.beam_search([[1]], BeamSearchParams(2, 2))


def test_the_arguments_of_a_partial_are_data(paired):
    def tokens(period):
        params = greedy(4, logits_processors=[jax.tree_util.Partial(cycle, period)])
        return token_ids(run(paired[0], [5], params.clone()))

    assert tokens(2) == [[0, 1, 0, 1]]
    with compilations() as compiled:
        assert tokens(3) == [[0, 1, 2, 0]]
    assert not compiled


def in_place(ids, logits):
    logits[0] = 0
    return logits


@pytest.mark.parametrize(
    "processor",
    [
        in_place,
        lambda ids, x: x + len(ids),
        lambda _, x: x[:3],
        lambda x: x,
        "my.module:Class",
        int,
    ],
)
def test_what_is_no_jax_processor_is_refused_at_once(paired, processor):
    with pytest.raises(ValueError, match="index 0: logits_processors must hold JAX functions"):
        run(paired[0], [5], SamplingParams(logits_processors=[processor]))


def test_a_processor_that_vmap_cannot_take_is_refused_at_once(paired):
    def on_the_host(_, logits):
        return jax.pure_callback(np.negative, logits, logits)

    with pytest.raises(ValueError, match="vmap"):
        run(paired[0], [5], SamplingParams(logits_processors=[on_the_host]))


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": [93]},
        {"allowed_token_ids": [93], "temperature": 1, "top_p": 0.9, "logprobs": 1},
        {
            "allowed_token_ids": [93, 50256],
            "structured_outputs": StructuredOutputsParams(regex="~{5}"),
        },
    ],
)
def test_a_processor_that_leaves_no_token_ends_in_an_error(gpt2, options):
    params = SamplingParams(**{"temperature": 0, "logits_processors": [no_token_twice]} | options)
    failed, other = (o.outputs[0] for o in run(gpt2, [COUNT] * 2, [params, greedy(5)]))
    assert (failed.token_ids, failed.finish_reason) == ([93], "error")
    assert "logits_processors" in failed.stop_reason and other.token_ids == COUNT_IDS[:5]


def test_an_infinite_logit_wins(paired):
    params = SamplingParams(
        top_p=0.9, max_tokens=2, logits_processors=[lambda _, x: x.at[7].set(jnp.inf)]
    )
    assert token_ids(run(paired[0], [5], params)) == [[7, 7]]
