"""`speculative_config` in each of vLLM's spellings, and whatever prevents speculation."""

import argparse
import json

import pytest

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.speculative_config import read_speculative_config
from jaxllm.engine.startup.build import plan_memory
from tests.support import greedy, run, tiny_llm


def read(**settings):
    return read_speculative_config(EngineArgs("model", **settings))


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}, "ngram"),
        ({"speculative_model": "[ngram]", "num_speculative_tokens": 3}, "ngram"),
        ({"speculative_config": {"model": "small", "num_speculative_tokens": 3}}, "draft_model"),
        ({"spec_method": "qwen3_next_mtp", "spec_tokens": 3}, "mtp"),
        ({"speculative_config": {"num_speculative_tokens": 3, "model": None}}, "mtp"),
    ],
)
def test_spellings(settings, method):
    config = read(**settings)
    assert (config.method, config.num_speculative_tokens) == (method, 3)


def test_flags_limits_by_batch_size_and_one_bound_for_both():
    limits = {"num_speculative_tokens_per_batch_size": [[2, 8, 1], [9, 99, 0]]}
    text = json.dumps({"method": "ngram", "prompt_lookup_max": 4, **limits})
    flags = ["--model", "m", "--speculative-config", text, "--spec-tokens", "6"]
    args = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(flags)
    config = read_speculative_config(EngineArgs.from_cli_args(args))
    assert [config.longest_draft(n) for n in (1, 2, 8, 9)] == [6, 1, 1, 0]
    assert list(config.prompt_lookup) == [4]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "medusa", "model": "x"}, "medusa"),
        ("ngram", "be a dict"),
        ({"method": "draft_model"}, "name the draft model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [3]}, "triples"),
    ],
)
def test_a_setting_that_cannot_be_used_warns(caplog, config, cause):
    assert read(speculative_config=config) is None
    assert "without speculation" in caplog.text and cause in caplog.text


def test_a_misspelt_key_is_named(caplog):
    assert read(speculative_config={"method": "ngram", "prompt_lookup_mx": 3})
    assert "prompt_lookup_mx" in caplog.text


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("qwen2", {"method": "mtp"}, "Only Qwen3.5"),
        ("qwen2", {"model": "./no/such/folder"}, "no/such/folder"),
        ("qwen3_5", {"method": "mtp"}, "no tensor mtp."),
    ],
)
def test_an_engine_whose_drafter_is_missing_warns_and_runs(checkpoint, caplog, name, config, cause):
    llm = tiny_llm(checkpoint(name)[0], speculative_config=config)
    assert "without speculation" in caplog.text and cause in caplog.text
    assert len(run(llm, [[1, 2, 3]], greedy(3))[0].outputs[0].token_ids) == 3


def test_a_cards_plan_makes_room_for_a_draft_model_or_goes_without(tmp_path_factory, caplog):
    small, large = (
        write_config(n, tmp_path_factory.mktemp("m")) for n in ("qwen2.5-0.5b", "qwen2.5-3b")
    )

    def plan(card, **config):
        return plan_memory(EngineArgs(large, max_model_len=4096, speculative_config=config), card)

    alone, both = plan("t4"), plan("t4", model=small)
    assert 0.9 * 2**30 < both.drafter < 4 * 2**30 and both.total <= both.limit
    assert both.cached_tokens < alone.cached_tokens and not caplog.text
    assert plan("t4", model=large) == alone
    assert "leaves no room" in caplog.text
