"""Each family with each feature that depends on a family's layers, against transformers."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, EngineArgs, PoolingParams
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.lora.adapter import Adapter
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.step.adapters import targets_of
from tests import support
from tests.lora.support import assert_scores, random_adapter
from tests.quantisation.support import unpacked_model
from tests.support import greedy, random_checkpoint, random_prompts, run, tiny_llm

FAMILIES = [
    "qwen3_5",
    "gemma4",
    "gpt_oss",
    "granitemoe",
    "opt-narrow",
    *map(support.slow_case, ("qwen3_5_moe", "qwen3_next", "gemma4-moe", "gemma4_unified")),
    *map(support.slow_case, ("qwen3_moe", "mixtral", "granite", "olmo2", "olmo3", "smollm3")),
    *map(support.slow_case, ("glm4_moe_lite", "deepseek_v2", "deepseek_v3")),
    *map(support.slow_case, ("nemotron_h", "nemotron_h-moe")),
    *map(support.slow_case, ("granitemoehybrid", "granitemoehybrid-dense")),
    *map(support.slow_case, ("ministral3", "gpt_neox", "opt")),
    *map(support.slow_case, ("glm4_moe", "olmoe")),
]
PROMPTS = random_prompts([1, 30, 7, 45, 12], shared=35)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, checkpoint):
    folder, model = checkpoint(request.param)
    options = {"num_gpu_blocks_override": 9, "max_logprobs": -1, "enable_lora": True}
    with tiny_llm(folder, **options) as llm:
        yield llm, model


def test_logprobs_when_chunked_preempted_and_cached(family):
    llm, model = family
    outputs = run(llm, PROMPTS, greedy(40, logprobs=-1))
    assert llm._core.scheduler.preemptions and outputs[1].num_cached_tokens == 32
    for output in outputs:
        assert_scores(model, output)


def test_an_adapter_on_every_linear_layer(family, tmp_path):
    import torch

    llm, base = family
    linear = [name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear)]
    if base.config.model_type == "nemotron_h":  # PEFT refuses this layer in this family.
        linear = [name for name in linear if "out_proj" not in name]
    elif any(".experts" in name for name, _ in base.named_modules()):
        linear = [name for name in linear if "_attn" in name]  # PEFT takes an MLP for experts.
    model = random_adapter(base, tmp_path, target_modules=[n for n in linear if ".layers." in n])
    request = LoRARequest("a", 1, tmp_path)
    [output] = run(llm, PROMPTS[0], greedy(2, logprobs=-1), lora_request=request)
    assert_scores(model, output)
    with pytest.raises(AssertionError):
        assert_scores(base, output)


def test_hidden_states_and_embeddings(family):
    import torch

    (llm, model), prompt = family, PROMPTS[1]
    with torch.no_grad():
        expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    [output] = run(llm, prompt, greedy(1, hidden_states=[1, 2], prompt_hidden_states=[1, 2]))
    for layer in 1, 2:
        np.testing.assert_allclose(
            output.prompt_hidden_states[layer], expected[layer][0], atol=3e-4
        )
        found = output.outputs[0].hidden_states[layer][0]
        np.testing.assert_allclose(found, expected[layer][0, -1], atol=3e-4)
    params = PoolingParams(use_activation=False)
    [pooled] = llm.encode([prompt], params, pooling_task="token_embed", use_tqdm=False)
    np.testing.assert_allclose(pooled.outputs.data, expected[-1][0], atol=3e-4)


def test_a_step_of_gradient_descent_is_saved_and_exported(family, tmp_path):
    import torch

    (llm, base), tokens = family, PROMPTS[2]
    expected = copy.deepcopy(base)
    expected(torch.tensor([tokens])).logits.sin().mean().backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    gradient = jax.jit(jax.grad(lambda model: jnp.sin(model(tokens)).mean()))(llm.model)
    llm.update_weights(jax.tree.map(np.subtract, llm.model, gradient))
    llm.save(tmp_path / "saved")
    llm.export(tmp_path / "exported")
    llm.update_weights(base.state_dict())
    assert_scores(base, run(llm, tokens, greedy(1, logprobs=-1))[0])
    exported = unpacked_model(tmp_path / "exported")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), atol=2e-5, rtol=1e-4)
    with tiny_llm(tmp_path / "saved") as saved:
        # So large a step leaves a model that magnifies the last digits of its weights.
        assert_scores(exported, run(saved, tokens, greedy(1, logprobs=5))[0], 1e-3)


@pytest.mark.parametrize("name", ["roberta", support.slow_case("xlm-roberta")])
def test_roberta_classifies_texts_that_hold_its_padding_token(tmp_path, name):
    import torch

    model = random_checkpoint(name, tmp_path, "ForSequenceClassification", pad_token_id=1)
    prompts = [[5, 1, 1, 9, 7], [1, 8, 6], *random_prompts([126, 40]), [4, 1]]
    llm = tiny_llm(tmp_path, max_model_len=None)
    assert llm.model_config.max_model_len == 126
    for prompt, output in zip(prompts, llm.classify(prompts, use_tqdm=False), strict=True):
        expected = model(torch.tensor([prompt])).logits[0].softmax(0).detach()
        np.testing.assert_allclose(output.outputs.probs, expected, atol=1e-5)
    tokens = np.array([[1, 1, 5, 1, 9], [5, 1, 9, 1, 1], [5, 7, 1, 8, 9]])
    mask = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 0, 1, 1]])
    expected = model.roberta(torch.tensor(tokens), torch.tensor(mask))[0].detach().numpy()
    found = np.asarray(llm.model.hidden_states(tokens, mask))
    np.testing.assert_allclose(found[mask == 1], expected[mask == 1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "tolerance"),
    [
        ("EleutherAI/pythia-70m", "CausalLM", 2e-2),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "CausalLM", 1e-3),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "ImageTextToText", 1e-3),
    ],
)
def test_published_checkpoints(name, auto, tolerance, caplog):
    import torch
    import transformers

    model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is", "def fibonacci(n):\n    return 日本 12345"]
    with LLM(name, dtype="float32", **support.TIGHT) as llm:
        for text, output in zip(texts, run(llm, texts, greedy(12, logprobs=3)), strict=True):
            assert output.prompt_token_ids == tokenizer(text).input_ids
            assert_scores(model, output, tolerance)
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


@pytest.mark.slow
def test_the_published_xlm_roberta(caplog):
    import torch
    from transformers import AutoModel, AutoTokenizer

    name, texts = "FacebookAI/xlm-roberta-base", ["Guten Morgen!", "日本の首都は <pad> 東京です。"]
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with LLM(name, dtype="float32") as llm:
        params = PoolingParams(use_activation=False)
        outputs = llm.encode(texts, params, pooling_task="token_embed", use_tqdm=False)
    for text, output in zip(texts, outputs, strict=True):
        expected = model(torch.tensor([tokenizer(text).input_ids]))[0][0].detach()
        np.testing.assert_allclose(output.outputs.data, expected, atol=1e-3)
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


def test_tensors_that_published_checkpoints_carry_in_vain_pass_in_silence(tmp_path, caplog):
    from safetensors.numpy import save_file

    state = {
        name: each.numpy()
        for name, each in random_checkpoint("gemma4", tmp_path).state_dict().items()
    }
    for path in tmp_path.glob("model*"):
        path.unlink()
    spare = ["model.layers.2.self_attn.k_proj.weight", "mtp.fc.weight", "model.audio_tower.a"]
    spare.append("v_head.weight")
    save_file(state | dict.fromkeys(spare, np.zeros(1, "f4")), tmp_path / "model.safetensors")
    tiny_llm(tmp_path)
    assert caplog.messages[-1].endswith(f"tensors: {spare[-1]}")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}),
        ("qwen3_5", {"layer_types": ["sliding_attention", *["full_attention"] * 2]}),
        ("qwen3_5", {"hidden_act": "gelu"}),
        ("qwen3_5", {"linear_num_value_heads": 3}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"0": {"sliding_window": 3}}}),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 16}}}),
        ("qwen3_5", {"full_attention_interval": 2}),
        ("qwen3_5", {"partial_rotary_factor": 0.0}),
        ("gemma4", {"global_head_dim": 32}),
        ("gemma4", {"num_kv_shared_layers": 3}),
        ("gemma4", {"vocab_size_per_layer_input": 300}),
        ("gpt_oss", {"quantization_config": {"quant_method": "quark"}}),
    ],
)
def test_a_field_that_cannot_be_followed_is_named(checkpoint, name, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        tiny_llm(checkpoint(name)[0], hf_overrides=changes)


_YARN = {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4.0}
_BY_TYPE = {"full_attention": _YARN | {"original_max_position_embeddings": 64}}
_BY_TYPE["sliding_attention"] = {"rope_type": "default", "rope_theta": 50.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4", {"rope_parameters": _BY_TYPE}),
        ("gemma3", {"rope_parameters": _BY_TYPE}),
        ("qwen3_5", {"partial_rotary_factor": 0.5}),
    ],
)
def test_rotary_overrides(checkpoint, tmp_path, name, changes):
    plain = {"rope_scaling": None} if name == "gemma3" else {}
    model = random_checkpoint(name, tmp_path, **copy.deepcopy(changes), **plain)
    llm = tiny_llm(checkpoint(name)[0], hf_overrides=changes)
    assert_scores(model, run(llm, PROMPTS[1], greedy(2, logprobs=5))[0])


def test_gemma_4_drops_an_adapters_idle_factors_and_names_those_it_cannot_apply(checkpoint):
    targets = targets_of(describe_model(EngineArgs(checkpoint("gemma4")[0]))[1], 8)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}

    def build(*modules):
        shapes = {"A": (2, 96), "B": (64, 2)}
        tensors = {f"model.{m}.lora_{h}.weight": np.ones(shapes[h]) for m in modules for h in "AB"}
        return Adapter.build(config, tensors, targets)

    own, shared = (f"layers.{n}.self_attn.k_proj" for n in (0, 2))
    assert build(own, shared) == build(own)
    with pytest.raises(ValueError, match=r"outside the layers.*per_layer_model_projection"):
        build(own, "per_layer_model_projection")
