"""The defaults and the extra EOS ids of generation_config.json."""

import json

import pytest

from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.sampling_params import BeamSearchParams
from tests.support import greedy, run, token_ids


@pytest.fixture
def configured(tmp_path):
    """An engine with the weights of `tiny`, whose folder has this generation_config.json."""

    def build(fields, **options):
        (tmp_path / "generation_config.json").write_text(json.dumps(fields))
        options |= {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256}
        folder = write_config("tiny", tmp_path, num_hidden_layers=2)
        return LLM(
            folder, dtype="float32", load_format="dummy", skip_tokenizer_init=True, **options
        )

    return build


def test_its_defaults_apply_only_without_params(configured):
    llm = configured({"top_k": 1, "temperature": 0.6, "max_new_tokens": 5, "do_sample": True})
    [best] = token_ids(run(llm, [1], greedy(16, ignore_eos=True)))
    assert token_ids(run(llm, [1], None)) == [best[:5]]
    [own] = token_ids(run(llm, [1], SamplingParams(seed=0, ignore_eos=True)))
    assert len(own) == 16 and own != best


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"top_p": 0.8, "top_k": 20}),
        ({"generation_config": "vllm"}, {}),
        ({"override_generation_config": {"top_k": 3}}, {"top_p": 0.8, "top_k": 3}),
        ({"generation_config": "vllm", "override_generation_config": {"top_k": 3}}, {"top_k": 3}),
    ],
)
def test_settings_replace_its_defaults(configured, options, expected):
    llm = configured({"top_p": 0.8, "top_k": 20, "min_p": None}, **options)
    llm.get_default_sampling_params().top_k = 99
    assert llm.get_default_sampling_params() == SamplingParams(**expected)


def test_it_may_come_from_another_folder(dummy, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"generation_config\.json"):
        dummy(generation_config=str(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.25}')
    assert dummy(generation_config=str(tmp_path)).get_default_sampling_params().temperature == 0.25


@pytest.mark.parametrize("mode", ["auto", "vllm"])
def test_its_eos_ids_end_every_request(tiny, configured, mode):
    [best] = token_ids(run(tiny, [1], greedy(6, ignore_eos=True)))
    llm = configured({"eos_token_id": [best[3], 600]}, generation_config=mode)
    [sample] = run(llm, [1], greedy(6))[0].outputs
    assert sample.token_ids == best[: best.index(best[3]) + 1]
    assert (sample.finish_reason, sample.stop_reason) == ("stop", best[3])
    assert token_ids(run(llm, [1], greedy(6, ignore_eos=True))) == [best]


@pytest.mark.parametrize(("name", "value"), [("repetition_penalty", -1), ("top_p", 0)])
def test_a_default_that_is_refused_is_traced_to_the_file(configured, name, value):
    llm = configured({name: value})
    with pytest.raises(ValueError, match=f"{name}.*generation_config.json"):
        run(llm, [1], None)
    assert len(run(llm, [1], greedy(1))) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"beams": 2}, "beams"),
        ({"eos_token_id": "</s>"}, "eos_token_id must"),
        ({"suppress_tokens": 5}, "suppress_tokens must"),
    ],
)
def test_a_bad_override_is_named(configured, fields, cause):
    with pytest.raises(ValueError, match=cause):
        configured({}, override_generation_config=fields)


def test_suppressed_tokens_are_never_drawn(tiny, configured):
    [best] = token_ids(run(tiny, [1], greedy(3, ignore_eos=True)))
    llm = configured({"suppress_tokens": [*best, 9999]}, generation_config="vllm")
    [expected] = token_ids(run(tiny, [1], greedy(3, logit_bias=dict.fromkeys(best, -100))))
    pushed = greedy(3, logit_bias=dict.fromkeys(best, 100))
    assert token_ids(run(llm, [[1]] * 2, [greedy(3), pushed])) == [expected] * 2
    sampled = SamplingParams(n=4, seed=0, max_tokens=3, allowed_token_ids=[best[0], 5])
    assert {t for s in run(llm, [1], sampled)[0].outputs for t in s.token_ids} == {5}
    [found] = llm.beam_search([{"prompt_token_ids": [1]}], BeamSearchParams(2, 3))
    assert not {token for beam in found.sequences for token in beam.tokens[1:]} & set(best)
