"""Configurations of the models that run with random weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_QWEN2 = {
    "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "vocab_size": 151936,
    "num_key_value_heads": 2, "max_position_embeddings": 32768, "rope_theta": 1e6,
    "tie_word_embeddings": True,
}  # fmt: skip

SHAPES: dict[str, Mapping[str, Any]] = {
    # So little arithmetic that a step costs what the engine's bookkeeping costs.
    "tiny": {
        **_LLAMA, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "head_dim": 32, "num_attention_heads": 2,
        "num_key_value_heads": 1, "max_position_embeddings": 2048,
    },
    "qwen2.5-0.5b": {
        **_QWEN2, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
        "num_attention_heads": 14,
    },
    "qwen2.5-3b": {
        **_QWEN2, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
        "num_attention_heads": 16,
    },
    "qwen3-0.6b": {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 1024,
        "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
        "num_key_value_heads": 8, "max_position_embeddings": 40960, "tie_word_embeddings": True,
    },
    "qwen2.5-14b": {
        **_QWEN2, "vocab_size": 152064, "hidden_size": 5120, "intermediate_size": 13824,
        "num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    },
    "gemma-2-2b": {"architectures": ["Gemma2ForCausalLM"]},  # transformers' defaults.
    "gemma-3-4b": {
        "architectures": ["Gemma3ForCausalLM"], "hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "sliding_window": 1024,
    },
    "granite-3.1-1b-a400m": {
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "vocab_size": 49155,
        "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32,
        "num_experts_per_tok": 8, "max_position_embeddings": 131072, "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {  # The experts are transformers' defaults.
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "head_dim": 128,
        "num_hidden_layers": 48, "norm_topk_prob": True, "max_position_embeddings": 40960,
    },
    "qwen3.5-0.8b": {
        "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "hidden_size": 1024,
        "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8,
        "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True,
    },
    # These two are transformers' defaults, as are the sizes that other shapes leave out.
    "qwen3.5-9b": {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"},
    "qwen3.5-35b-a3b": {"architectures": ["Qwen3_5MoeForCausalLM"]},
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 24, "num_local_experts": 32,
    },
    "gemma-4-e2b": {
        "architectures": ["Gemma4ForCausalLM"], "hidden_size": 1536, "intermediate_size": 6144,
        "num_hidden_layers": 35, "num_key_value_heads": 1, "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
        "layer_types": 7 * [*4 * ["sliding_attention"], "full_attention"],
    },
    "gemma-4-26b-a4b": {
        "architectures": ["Gemma4ForCausalLM"], "hidden_size": 2816, "intermediate_size": 2112,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
        "attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
        "moe_intermediate_size": 704, "final_logit_softcapping": 30.0,
    },
    # These two are transformers' defaults.
    "glm-4.7-flash": {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"},
    "deepseek-v3": {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"},
    # The heads, the groups and the state's size that these leave out are transformers' defaults.
    "nemotron-3-nano-4b": {
        "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "hidden_size": 3136,
        "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
        "intermediate_size": 12544, "num_attention_heads": 40, "mamba_num_heads": 96,
        "mamba_head_dim": 80, "max_position_embeddings": 262144,
    },
    "nemotron-3-nano-30b-a3b": {
        "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128,
        "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "routed_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 3712, "max_position_embeddings": 262144,
    },
    "minilm": {
        "architectures": ["BertModel"], "hidden_size": 384, "intermediate_size": 1536,
        "num_hidden_layers": 6,
    },
    "llama-3.1-8b": {
        **_LLAMA, "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
}  # fmt: skip
SHAPES["llama-3.1-70b"] = {
    **SHAPES["llama-3.1-8b"], "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64,
}  # fmt: skip


def write_config(shape: str, folder: str | Path, **changes: Any) -> str:
    """Makes `folder` a model for load_format="dummy"."""
    Path(folder, "config.json").write_text(json.dumps({**SHAPES[shape], **changes}))
    return str(folder)
