"""vLLM's keywords and helpers, and what the engine says while it starts."""

import dataclasses
import logging
import time

import pytest

from jaxllm import LLM, EngineArgs, SamplingParams
from jaxllm._utils import notices
from jaxllm.cli import main
from jaxllm.compat.helpers import FlexibleArgumentParser, print_embeddings
from jaxllm.engine import vllm_keywords
from jaxllm.runner.model_runner import ModelRunner
from tests.support import greedy, run, token_ids

HARMLESS = {
    "served_model_name": "m",
    "config_format": "hf",
    "code_revision": "main",
    "ignore_patterns": ["original/**/*"],
    "model_loader_extra_config": {},
    "long_prefill_token_threshold": 8,
    "prefix_caching_hash_algo": "sha256",
    "enable_expert_parallel": True,
    "cudagraph_capture_sizes": [1, 2],
    "optimization_level": 3,
    "mm_processor_kwargs": {"max_pixels": 1},
    "worker_extension_cls": "",
    "kv_transfer_config": None,
}


def test_keywords_are_ignored_or_refused_and_a_misspelt_one_is_an_error(dummy, tiny):
    llm, params = dummy(**HARMLESS), greedy(4, output_text_buffer_length=0)
    assert token_ids(run(llm, [1, 2], params, mm_processor_kwargs={})) == token_ids(
        run(tiny, [1, 2], params)
    )
    assert llm.reset_prefix_cache(reset_connector=True) and llm.get_world_size() == 1
    for name in vllm_keywords.REFUSED:
        with pytest.raises(ValueError, match=f"{name}='other' is not supported"):
            EngineArgs("m", **{name: "other"})
    with pytest.raises(TypeError, match="max_model_length"):
        LLM("m", max_model_length=8)


def test_a_script_builds_its_engine_from_flags(dummy_folder, capsys):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="other", runner="pooling", enforce_eager=True)
    flags = "--load_format=dummy --skip-tokenizer-init --max_model_len 32 --enable-expert-parallel"
    llm = LLM(**vars(parser.parse_args([*flags.split(), "--model", dummy_folder])))
    [output] = llm.embed([1, 2], use_tqdm=False)
    print_embeddings(output.outputs.embedding)
    assert llm.model_config.max_model_len == 32
    assert f"(size={output.outputs.hidden_size})" in capsys.readouterr().out


def test_help_explains_every_flag(capsys):
    with pytest.raises(SystemExit):
        main(["batch", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for field in dataclasses.fields(EngineArgs):
        if field.name not in (*vllm_keywords.DEFAULTS, "mesh"):
            assert f"--{field.name.replace('_', '-')}" in text
    assert "--block-size BLOCK_SIZE The tokens of a page (default: 16)" in text
    assert "{priority,fcfs}" in text and '{"id": "a", "prompt"' in text and "memory:" in text


def test_loading_and_slow_compilations_show_unless_silenced(dummy, capsys, monkeypatch):
    forward = ModelRunner._forward
    monkeypatch.setattr(notices, "SLOW_SECONDS", 0)
    monkeypatch.setattr(ModelRunner, "_forward", lambda *args: time.sleep(0.05) or forward(*args))

    def said(**options):
        run(dummy(**options), [1], SamplingParams(max_tokens=9))
        return capsys.readouterr().err

    text = said()
    assert "jaxllm: Loading" in text and "of KV cache" in text
    assert text.count("Compiling the step for") == 1
    assert "jaxllm" not in said(use_tqdm_on_load=False)
    monkeypatch.setattr(logging.getLogger("jaxllm"), "level", logging.WARNING)
    notices.Notices(True).say("hello")
    assert not capsys.readouterr().err
