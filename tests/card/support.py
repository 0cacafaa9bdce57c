"""Small checkpoints whose sizes suit a card's kernels, and comparisons in 16 bits."""

import jax
import numpy as np

from jaxllm import LLM
from tests import support
from tests.support import greedy, random_prompts, reference_logprobs, run

_SIZES = {
    "hidden_size": 256, "n_embd": 256, "word_embed_proj_dim": 128, "intermediate_size": 128,
    "ffn_dim": 128, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "num_attention_heads": 4, "n_head": 4, "head_dim": 64, "global_head_dim": 128,
    "vocab_size": 320, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16,
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 64, "qk_nope_head_dim": 48,
    "v_head_dim": 32,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "ssm_state_size": 128, "mamba_num_heads": 8, "mamba_head_dim": 80, "mamba_d_state": 128,
    "shared_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 128,
    # Every token takes every expert, so that rounding cannot change which it chooses.
    "num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 8, "top_k_experts": 8,
    "n_routed_experts": 8, "topk_group": 4,
}  # fmt: skip
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 192}
# About how far rounding takes a logprob from float32's. A fault shifts some by tenths or more.
TOLERANCE = {"float16": 0.02, "bfloat16": 0.15}
# Naming the usual backend spares each test the checks of the others.
BACKEND = "mosaic" if jax.__version_info__ >= (0, 11, 2) else "auto"
PROMPTS = random_prompts([1, 90, 17], shared=40)  # They are chunked, and share two pages.


def card_checkpoint(name, folder, head="ForCausalLM", **changes):
    """Saves a family of `support.TINY` with sizes that every kernel takes. Returns the model."""
    own = support.TINY[name][1] if name in support.TINY else {"hidden_size": name != "distilbert"}
    sizes = {key: value for key, value in _SIZES.items() if own.get(key)}
    if name == "phi3-longrope":  # It has a factor for each pair of its rotated dimensions.
        sizes["hidden_size"] = 64
    model = support.random_checkpoint(name, folder, head, **sizes | changes)
    for tensor in model.parameters():
        if tensor.ndim > 1:  # Sharp attention would magnify the rounding.
            tensor.data *= 0.4
    model.save_pretrained(folder, max_shard_size="200KB")
    return model


def card_llm(folder, **options):
    defaults = {"dtype": "float16", "skip_tokenizer_init": True, "num_gpu_blocks_override": 48}
    defaults["attention_backend"] = BACKEND
    return LLM(str(folder), **defaults | LIMITS | options)


def structure_of(llm):
    return llm._core.model_runner._structure


def assert_logprobs(model, outputs, tolerance=TOLERANCE["float16"]):
    """Each logprob that the outputs report is transformers', and the best of them is its best."""
    errors = []
    for output in outputs:
        prompt = output.prompt_token_ids
        for sample in output.outputs:
            rows = reference_logprobs(model, prompt + list(sample.token_ids))[len(prompt) - 1 : -1]
            for position, row in zip(sample.logprobs, rows, strict=True):
                found = np.array([score.logprob for score in position.values()])
                errors += [*abs(found - row[list(position)]), abs(found.max() - row.max())]
    # A recurrent layer normalises outputs that may be near zero, so it has outliers on a CPU too.
    is_recurrent = any("linear_attn" in name for name in model.state_dict())
    assert np.max(errors) < tolerance * (10 if is_recurrent else 2.5)
    assert np.mean(errors) < tolerance * (1 if is_recurrent else 0.5)


def assert_generates(llm, model, tolerance=TOLERANCE["float16"], **options):
    outputs = run(llm, PROMPTS, greedy(5, logprobs=5), **options)
    assert_logprobs(model, outputs, tolerance)
    support.assert_idle(llm)
    return outputs
