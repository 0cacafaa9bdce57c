"""`EngineArgs` and `SamplingParams`, before any model is loaded."""

import argparse
import inspect

import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, EngineArgs, SamplingParams


def test_none_means_the_default():
    unset = dict.fromkeys(["seed", "dtype", "block_size", "enable_prefix_caching", "runner"])
    args = EngineArgs("model", **unset)
    assert [getattr(args, name) for name in unset] == [0, "auto", 16, True, "auto"]


@pytest.mark.parametrize("dtype", ["half", "float16", np.float16, np.dtype("f2"), jnp.float16])
def test_spellings_of_a_dtype(dtype):
    assert EngineArgs("model", dtype=dtype).dtype == "float16"


def test_a_torch_dtype():
    import torch

    assert EngineArgs("model", dtype=torch.bfloat16).dtype == "bfloat16"


def test_vllms_tuning_options_are_accepted():
    tuning = {"enforce_eager": True, "swap_space": 4, "speculative_config": {"method": "ngram"}}
    assert EngineArgs("model", attention_backend="FLASH_ATTN", **tuning).attention_backend == "auto"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("quantization", "quark"), ("pipeline_parallel_size", 2)],
        *[("enable_lora_embedding_modules", True), ("lora_dtype", "float32")],
        *[("reasoning_parser", "granite"), ("tool_call_parser", "pythonic")],
        *[("masked_token_ids", np.arange(2))],
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name}=.* is not supported"):
        LLM("model", **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("model", None), ("dtype", "int8"), ("load_format", "pt"), ("seed", "1")],
        *[("max_model_len", 0), ("max_model_len", -1.0), ("max_num_seqs", 0), ("block_size", -1)],
        *[("gpu_memory_utilization", 0), ("gpu_memory_utilization", 90)],
        *[("runner", "draft"), ("convert", "reward"), ("logprobs_mode", "raw")],
        *[("max_logprobs", -2), ("pooler_config", "MEAN"), ("logits_processors", print)],
        *[("scheduling_policy", "lifo"), ("attention_backend", "tritn")],
        *[("hf_overrides", "rope_theta=1"), ("override_generation_config", "top_k=1")],
        *[("enable_prefix_caching", "false"), ("trust_remote_code", "no")],
    ],
)
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        EngineArgs(**{"model": "model", name: value})


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="max_len"):
        LLM("model", max_len=5)
    with pytest.raises(
        TypeError, match=r"LLM\(\) .*'max_model_length'. Did you mean max_model_len"
    ):
        LLM("model", max_model_length=64)


def test_the_signature_lists_the_settings_that_do_something():
    parameters = inspect.signature(LLM).parameters
    assert next(iter(parameters)) == "model" and "enforce_eager" not in parameters
    defaults = {"max_model_len": None, "dtype": "auto", "disable_log_stats": True}
    assert {name: parameters[name].default for name in defaults} == defaults


def test_the_keywords_that_vllm_0_36_added_are_known():
    new = """
        all2all_timeout_seconds mm_encoder_fp8_scale_save_every_wrap enable_prefill_hold
        prefill_hold_ttft_weight prefill_hold_max_wait release_weight_page_cache model_share_config
    """
    EngineArgs("model", chat_template_config=None, **dict.fromkeys(new.split(), 1))
    with pytest.raises(ValueError, match=r"chat_template_config=.*default_chat_template_kwargs"):
        EngineArgs("model", chat_template_config={"chat_template": "x"})


def test_flags_become_settings():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = "--model m --max-model-len -1 --no-enable-prefix-caching --gpu-memory-utilization 0.5"
    parsed = parser.parse_args([*flags.split(), "--hf-overrides", '{"vocab_size": 9}'])
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(
        "m",
        max_model_len=-1,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        hf_overrides={"vocab_size": 9},
    )


def test_sampling_params_are_normalised_as_in_vllm():
    params = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.1, seed=-1, stop="end")
    assert (params.top_p, params.top_k, params.min_p, params.seed) == (1, 0, 0, None)
    assert (params.stop, params.stop_token_ids, params.max_tokens) == (["end"], [], 16)
    assert SamplingParams(temperature=1e-9).temperature == 0.01
    optional = SamplingParams.from_optional(top_p=None, max_tokens=None)
    assert (optional.top_p, optional.max_tokens) == (1, None)


def test_a_clone_shares_no_list():
    params = SamplingParams(stop=["a"])
    params.clone().stop.append("b")
    assert params.stop == ["a"]


def test_the_repr_shows_what_differs_from_the_defaults():
    params = SamplingParams(top_k=5, trace_decode_token_ids=np.arange(2))
    assert repr(params) == "SamplingParams(top_k=5, trace_decode_token_ids=array([0, 1]))"


def test_an_unknown_key_of_the_poolers_settings_lists_the_known():
    with pytest.raises(ValueError, match=r"pooler_config.*pooling_type"):
        EngineArgs("model", pooler_config={"x": 1})
