"""Models, prompts and references that tests share."""

import contextlib
import copy
import importlib.util
import os
import threading

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm import LLM, SamplingParams
from jaxllm.runner.compilation.compilation_cache import cache_folder
from jaxllm.runner.compilation.precompiler import THREAD_NAME
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kernels.native import NativeKernels

# `make test-xla` hides the compiler, so that every engine falls back to XLA.
ON_XLA = not NativeKernels(cache_folder(), required=False).wait()
needs_compiler = pytest.mark.skipif(ON_XLA, reason="needs a C++ compiler")
NATIVE = pytest.param("native", marks=needs_compiler)
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
needs_cuda_plugin = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    reason="compiling for a card needs JAX's CUDA plugin",
)
SIMULATED = "SIMULATOR_CARD" in os.environ

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = "One, two, three,"
COUNT_IDS = [1440, 11, 1936, 11, 2237, 11, 3598, 11]
COUNT_TEXT = " four, five, six, seven,"
# Chunked prefill, too few pages for all at once, and a prefix to share.
TIGHT = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 16, "max_model_len": 128}

_ROTARY = {
    "vocab_size": 301, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256,
}  # fmt: skip
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {**_SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN_TUNED = {
    "beta_fast": 8,
    "beta_slow": 2,
    "mscale": 2.0,
    "mscale_all_dim": 0.5,
    "truncate": False,
}
_GEMMA = {
    **_ROTARY, "head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 17,
    "attention_bias": True,
}  # fmt: skip
_GRANITE = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
}  # fmt: skip
_EXPERTS = {**_ROTARY, "intermediate_size": 27, "num_local_experts": 7, "num_experts_per_tok": 3}
_NEOX = {key: value for key, value in _ROTARY.items() if key != "num_key_value_heads"}
_OPT = {key.replace("intermediate_size", "ffn_dim"): value for key, value in _NEOX.items()}
_HYBRID = {
    **_ROTARY, "num_hidden_layers": 3, "head_dim": 32, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 11, "linear_value_head_dim": 37,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}  # fmt: skip
_SHARED_EXPERT = {
    "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 23,
    "shared_expert_intermediate_size": 19,
}  # fmt: skip
_NEMOTRON = {
    **{key: value for key, value in _ROTARY.items() if key != "num_hidden_layers"}, "head_dim": 32,
    "mamba_num_heads": 6, "mamba_head_dim": 37, "n_groups": 2, "ssm_state_size": 11,
    "chunk_size": 16,
}  # fmt: skip
_GRANITE_4 = {
    **_GRANITE, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 19,
    "mamba_n_heads": 8, "mamba_d_state": 11, "mamba_chunk_size": 16,
}  # fmt: skip
_GEMMA_4 = {
    **_ROTARY, "head_dim": 32, "global_head_dim": 64, "sliding_window": 17, "pad_token_id": None,
    "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0,
}  # fmt: skip
_LATENT = {
    **_ROTARY, "kv_lora_rank": 29, "q_lora_rank": 21, "v_head_dim": 13,
    "qk_nope_head_dim": 11, "qk_rope_head_dim": 8, "moe_intermediate_size": 23,
    "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2,
    "routed_scaling_factor": 1.5, "rms_norm_eps": 0.01,
}  # fmt: skip
_DEEPSEEK_YARN = {**_SCALED, "rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3}
TINY = {
    "llama3": ("llama", {**_ROTARY, "head_dim": 64, "rope_parameters": _LLAMA3}),
    "llama-linear-biased": ("llama", {
        **_ROTARY, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
    }),
    "llama-yarn": ("llama", {
        **_ROTARY, "rope_parameters": {**_SCALED, "rope_type": "yarn", **_YARN_TUNED},
    }),
    "qwen2": ("qwen2", {**_ROTARY, "tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {**_ROTARY, "rope_parameters": {**_SCALED, "rope_type": "yarn"}}),
    "qwen2-sliding": ("qwen2", {
        **_ROTARY, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1,
    }),
    "qwen3": ("qwen3", {**_ROTARY, "head_dim": 32, "attention_bias": True}),
    "mistral": ("mistral", {**_ROTARY, "head_dim": 32, "sliding_window": 24}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", {
        **_GEMMA, "num_hidden_layers": 3, "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0,
    }),
    "phi3": ("phi3", {**_ROTARY, "sliding_window": 31, "pad_token_id": None}),
    "phi3-longrope": ("phi3", {
        **_ROTARY, "original_max_position_embeddings": 64, "pad_token_id": None,
        "rope_parameters": {
            "rope_type": "longrope", "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13],
        },
    }),
    "gpt2": ("gpt2", {
        "vocab_size": 301, "n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 256,
    }),
    "ministral3": ("ministral3", {
        **_ROTARY, "head_dim": 32, "rope_parameters": {
            **_SCALED, "rope_type": "yarn", "original_max_position_embeddings": 16, "factor": 16.0,
            "llama_4_scaling_beta": 0.3,
        },
    }),
    "olmo2": ("olmo2", {**_ROTARY, "attention_bias": True}),
    "olmo3": ("olmo3", {
        **_ROTARY, "sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {**_SCALED, "rope_type": "yarn"},
    }),
    "smollm3": ("smollm3", {**_ROTARY, "no_rope_layer_interval": 2, "pad_token_id": None}),
    "granite": ("granite", {**_ROTARY, **_GRANITE, "mlp_bias": True}),
    "granitemoe": ("granitemoe", {**_EXPERTS, **_GRANITE}),
    "mixtral": ("mixtral", {**_EXPERTS, "sliding_window": 40}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "moe_intermediate_size": 23, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", {
        **_ROTARY, "intermediate_size": 27, "num_experts": 7, "num_experts_per_tok": 3,
        "clip_qkv": 1.5, "attention_bias": True,
    }),
    "glm4_moe": ("glm4_moe", {
        **_ROTARY, "num_hidden_layers": 3, "head_dim": 32, "attention_bias": True,
        "use_qk_norm": True, "moe_intermediate_size": 23, "n_routed_experts": 12, "n_group": 4,
        "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7,
    }),
    "qwen3_5": ("qwen3_5_text", {**_HYBRID, "attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_HYBRID, **_SHARED_EXPERT}),
    "qwen3_next": ("qwen3_next", {
        **_HYBRID, **_SHARED_EXPERT, "norm_topk_prob": False, "mlp_only_layers": [2],
        "linear_conv_kernel_dim": 3,
    }),
    # The last layer has no cache, and the one before it is recurrent.
    "nemotron_h": ("nemotron_h", {
        **_NEMOTRON, "hybrid_override_pattern": "M-*M-", "use_bias": True, "mlp_bias": True,
    }),
    "nemotron_h-moe": ("nemotron_h", {
        **_NEMOTRON, "hybrid_override_pattern": "ME*E", "n_routed_experts": 8, "n_group": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 23, "routed_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 19, "moe_latent_size": 40, "conv_kernel": 3,
        "use_conv_bias": False, "topk_group": 2,
    }),
    "granitemoehybrid": ("granitemoehybrid", {
        **_EXPERTS, **_GRANITE_4, "mamba_n_groups": 2, "mamba_proj_bias": True,
        "position_embedding_type": "nope",
    }),
    "granitemoehybrid-dense": ("granitemoehybrid", {
        **_ROTARY, **_GRANITE_4, "num_local_experts": 0, "num_experts_per_tok": 0,
        "position_embedding_type": "rope", "tie_word_embeddings": True,
    }),
    "gemma4": ("gemma4_text", {
        **_GEMMA_4, "num_hidden_layers": 4, "layer_types": 2 * _GEMMA_4["layer_types"],
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 9,
        "vocab_size_per_layer_input": 301,
    }),
    "gemma4-moe": ("gemma4_text", {
        **_GEMMA_4, "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 5,
        "top_k_experts": 2, "moe_intermediate_size": 23, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "attention_bias": True,
    }),
    # The full layers' pages are half as large as the sliding layer's, so they divide an array.
    "gemma4_unified": ("gemma4_unified_text", {
        **_GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "head_dim": 64,
        "num_hidden_layers": 3, "layer_types": ["sliding_attention", *2 * ["full_attention"]],
    }),
    "gpt_oss": ("gpt_oss", {
        **_EXPERTS, "head_dim": 32, "sliding_window": 13, "swiglu_limit": 2.0,
        "rope_parameters": {**_SCALED, "rope_type": "yarn", "truncate": False},
    }),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "deepseek_v2": ("deepseek_v2", {
        **_LATENT, "q_lora_rank": None, "first_k_dense_replace": 1,
        "topk_method": "group_limited_greedy", "rope_parameters": _DEEPSEEK_YARN,
        "kv_lora_rank": 30, "qk_nope_head_dim": 10,  # torch's complex numbers need even sizes.
    }),
    "deepseek_v3": ("deepseek_v3", {
        **_LATENT, "first_k_dense_replace": 1, "attention_bias": True,
        "rope_parameters": _DEEPSEEK_YARN,
    }),
    "gpt_neox": ("gpt_neox", _NEOX),
    "gpt_neox-sequential": ("gpt_neox", {
        **_NEOX, "use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5,
    }),
    "opt": ("opt", _OPT),
    "opt-narrow": ("opt", {**_OPT, "word_embed_proj_dim": 40, "do_layer_norm_before": False}),
}  # fmt: skip


_ENCODER = {
    "vocab_size": 301, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2,
    "num_attention_heads": 2, "max_position_embeddings": 128,
}  # fmt: skip
_LONGER = {**_ENCODER, "hidden_size": 128, "num_attention_heads": 4, "max_position_embeddings": 200}
ENCODERS = {
    **{name: (name, _ENCODER) for name in ("bert", "roberta", "xlm-roberta")},
    "mpnet": ("mpnet", _LONGER),
    "electra": ("electra", {**_LONGER, "embedding_size": 37}),
    "distilbert": ("distilbert", {
        "vocab_size": 301, "dim": 128, "hidden_dim": 81, "n_layers": 2, "n_heads": 4,
        "max_position_embeddings": 200,
    }),
    "modernbert": ("modernbert", {
        **_LONGER, "num_hidden_layers": 3, "local_attention": 22, "pad_token_id": 0,
        "cls_token_id": None, "sep_token_id": None, "local_rope_theta": 50.0,
    }),
    "modernbert-biased": ("modernbert", {
        **_LONGER, "num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 70,
        "pad_token_id": 0, "cls_token_id": None, "sep_token_id": None, "norm_bias": True,
        "attention_bias": True, "mlp_bias": True, "classifier_bias": True,
        "classifier_pooling": "mean", "classifier_activation": "silu", "hidden_activation": "silu",
    }),
    "embeddinggemma": ("gemma3_text", {
        **TINY["gemma3"][1], "use_bidirectional_attention": True, "sliding_window": 26,
        "num_attention_heads": 4, "num_key_value_heads": 1,
    }),
}  # fmt: skip


def random_checkpoint(name, folder, head="ForCausalLM", **changes):
    """Saves a sharded checkpoint whose norms and biases are not trivial. Returns the model."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_type, fields = (ENCODERS | TINY)[name]
    fields = copy.deepcopy(fields) | {"bos_token_id": None, "eos_token_id": None} | changes
    if "kv_lora_rank" in fields:  # transformers expands a key and a value for every head.
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    config = transformers.AutoConfig.for_model(model_type, **fields)
    auto = getattr(transformers, f"AutoModel{head}")
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = auto.from_config(config, **plain).eval()
    perturb(model).save_pretrained(folder, max_shard_size="200KB")
    return model


def perturb(model):
    for key, tensor in model.named_parameters():
        if tensor.ndim > 1:
            tensor.data.normal_(0, 0.15)
        else:
            # A recurrent layer decays slowly, so that a wrong state shows many tokens later.
            mean = -4 if key.endswith("A_log") else 0 if key.endswith("bias") else 1
            tensor.data.normal_(mean, 0.3)
    for key, tensor in model.named_buffers():
        if key.endswith("layer_scalar"):
            tensor.normal_(1, 0.2)
        if key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2)
    return model


def reference_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def reference_logprobs(model, ids):
    return log_softmax(reference_logits(model, ids).astype(np.float64), axis=-1)


def assert_greedy(model, outputs, count, slack=0.0):
    """Each output is `count` tokens, each transformers' best after those before it."""
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, output.outputs[0].token_ids
        assert len(tokens) == count
        logits = reference_logits(model, prompt + tokens)[len(prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[np.arange(count), tokens]).max() <= slack


def tiny_llm(folder, **options):
    return LLM(folder, **{"dtype": "float32", "skip_tokenizer_init": True, **TIGHT, **options})


def random_prompts(lengths, seed=0, shared=0):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(300, size=shared).tolist()
    return [prefix + rng.integers(300, size=n).tolist() for n in lengths]


def on_any_card(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.any_card])


def this_card():
    return Hardware.of(jax.devices()[0])


def slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def run(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def token_ids(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def assert_idle(llm):
    assert not llm.llm_engine.has_unfinished_requests()
    for scheduler in llm._core.replicas.schedulers:
        assert scheduler.schedule() is None
        assert scheduler.kv_cache_manager.allocator.available == scheduler.config.total_pages
        if states := scheduler.kv_cache_manager.states:
            assert states.allocator.reclaimable == scheduler.config.state_slots


def finish_precompiling():
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program compiled, or read from the cache."""
    finish_precompiling()
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
