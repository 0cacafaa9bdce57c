"""Sharded engines against transformers and PEFT. `test_on_four_devices.py` runs these."""

import collections
import gc

import jax
import numpy as np
import pytest

from benchmarks.lora import random_adapter
from jaxllm import ModelRegistry
from jaxllm.engine.speculation.speculator import Acceptance
from jaxllm.models.llama import Llama, LlamaLayer
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.sampling_params import BeamSearchParams, SamplingParams
from tests import support
from tests.engine.bursts import assert_same_bits
from tests.engine.test_batch_invariance import assert_invariant
from tests.engine.test_bursts import assert_transformers_agrees, mixed_params
from tests.engine.test_kv_cache_dtype import assert_scaled, with_scales
from tests.images.support import Family
from tests.images.test_families import check_chunked_cached_and_preempted
from tests.lora.experts import assert_a_mixed_batch
from tests.models.routers import assert_routed
from tests.quantisation.support import LINEAR, assert_scores, quantised_pair, scores
from tests.speculation.heads import DFlash, Eagle3
from tests.speculation.support import assert_same
from tests.speculation.test_heads import assert_logits, engine_with, showing_logits
from tests.speculation.test_models import (
    ReferenceHead,
    assert_plain_outputs,
    record_drafts,
    with_drafter,
)
from tests.steering.support import assert_hooks_agree, assert_readings_agree, mixed_batch
from tests.steering.test_embeds_and_lens import assert_embeds_agree, assert_lens_agrees
from tests.steering.test_everywhere import assert_grid_agrees, with_words
from tests.support import greedy, random_prompts, reference_logprobs, run, tiny_llm, token_ids
from tests.training.test_adapter_training import assert_gradients_are_pefts
from tests.training.test_interventions import assert_gradients_agree

# Fewer key-value heads than devices; neither the MLP nor the vocabulary of 301 divides.
ROTARY = {"num_attention_heads": 8, "hidden_size": 128, "intermediate_size": 82}
CHANGES = {"gpt2": {"n_head": 4}, "bert": {"num_attention_heads": 4}}
CHANGES["mistral"] = ROTARY | {"num_key_value_heads": 4}
CHANGES["gemma2"] = ROTARY | {"num_key_value_heads": 1}
CHANGES["gpt_neox"] = {"num_attention_heads": 4, "intermediate_size": 82}
CHANGES["opt"] = {"num_attention_heads": 4, "ffn_dim": 82, "max_position_embeddings": 128}
_RECURRENT = ROTARY | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
CHANGES |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), _RECURRENT)
# Mamba's groups are more than the devices, and as many. Granite's are two, and one.
CHANGES["nemotron_h"] = ROTARY | {"mamba_num_heads": 16, "n_groups": 8}
CHANGES["nemotron_h-moe"] = ROTARY | {"mamba_num_heads": 8, "n_groups": 4}
slow = pytest.mark.slow


def saved(name, folder, **options):
    return support.random_checkpoint(name, folder, **CHANGES.get(name, ROTARY) | options)


def bytes_by_device():
    gc.collect()
    buffers = {
        (shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    held = collections.Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return held


def assert_matches(llm, model, atol=2e-4, **options):
    prompts = random_prompts([3, 50]) + random_prompts([4, 9], shared=35)
    for output in run(llm, prompts, greedy(5, logprobs=0), **options):
        prompt, [sample] = output.prompt_token_ids, output.outputs
        expected = reference_logprobs(model, prompt + sample.token_ids)[len(prompt) - 1 : -1]
        found = [
            position[token].logprob
            for position, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ]
        np.testing.assert_allclose(found, expected[np.arange(5), sample.token_ids], atol=atol)
        np.testing.assert_allclose(found, expected.max(axis=1), atol=2 * atol)


@slow
@support.needs_compiler
def test_bursts_give_the_bits_of_single_steps(tmp_path):
    model = saved("qwen2", tmp_path)
    llm = tiny_llm(tmp_path, tensor_parallel_size=4)
    outputs = assert_same_bits(llm, random_prompts([3, 50, 9]), mixed_params())
    assert_transformers_agrees(model, outputs)


@slow
def test_an_8_bit_kv_cache_with_scales(tmp_path):
    model = saved("qwen2", tmp_path / "source")
    folder = with_scales(tmp_path / "source", tmp_path / "scaled", (0.013, 0.7))
    assert_scaled(folder, model, (0.013, 0.7), tensor_parallel_size=4)


@pytest.mark.parametrize(
    ("family", "format", "pattern", "backend"),
    [
        ("qwen2", "gptq-own-orders", LINEAR, "auto"),
        pytest.param("deepseek_v3", "fp8-block", LINEAR, "auto", marks=slow),
        pytest.param("granitemoehybrid-dense", "fp8-channel", r"_proj\.weight", "auto", marks=slow),
        pytest.param("qwen3_moe", "gptq-desc-act", f"{LINEAR}|lm_head", "xla", marks=slow),
        pytest.param("qwen3_moe", "nvfp4", f"{LINEAR}|lm_head", "auto", marks=slow),
        pytest.param(
            "qwen3_5", "fp8-channel", r"_proj(prepare_qkv|_z)?\.weight", "auto", marks=slow
        ),
    ],
)
def test_a_quantised_checkpoint_and_its_save(family, format, pattern, backend, tmp_path):
    saved(family, tmp_path / "source")
    folder, model = quantised_pair(tmp_path / "source", tmp_path, format, pattern)
    with tiny_llm(folder, tensor_parallel_size=4, attention_backend=backend) as llm:
        assert_scores(llm, model)
        llm.save(tmp_path / "saved")
    assert_scores(tiny_llm(tmp_path / "saved"), model)


@slow
def test_mxfp4_experts_whose_shares_are_padded_for_the_kernel(tmp_path):
    saved("gpt_oss", tmp_path / "source", intermediate_size=192)
    folder, model = quantised_pair(tmp_path / "source", tmp_path, "mxfp4", r"experts\.\w+_proj$")
    assert_scores(tiny_llm(folder, tensor_parallel_size=2), model, tolerance=1e-3)


@slow
def test_int4_has_the_same_values_on_any_number_of_devices(tmp_path):
    saved("mixtral", tmp_path)
    one, four = (tiny_llm(tmp_path, quantization="int4", tensor_parallel_size=n) for n in (1, 4))
    np.testing.assert_allclose(scores(four), scores(one), atol=3e-4)


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        *(
            pytest.param(name, marks=slow)
            for name in (
                "llama-linear-biased",
                "qwen2",
                "qwen3",
                "mistral",
                "gemma2",
                *("glm4_moe_lite", "deepseek_v2", "deepseek_v3"),
                "gemma3",
                "phi3",
                *("olmo3", "smollm3", "granite", "ministral3", "gpt_neox", "opt"),
                *("nemotron_h", "nemotron_h-moe", "granitemoehybrid", "granitemoehybrid-dense"),
                *("granitemoe", "mixtral", "gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
                *("gemma4", "gemma4-moe", "gemma4_unified", "glm4_moe", "olmoe"),
            )
        ),
    ],
)
def test_each_family_matches_and_each_device_holds_its_share(tmp_path, name):
    model, before = saved(name, tmp_path), bytes_by_device()
    with tiny_llm(str(tmp_path), tensor_parallel_size=4, num_gpu_blocks_override=9) as llm:
        held, plan = bytes_by_device() - before, llm.memory_plan
        assert held == dict.fromkeys(range(4), plan.weights + plan.cache)
        whole = 4 * sum(tensor.numel() for tensor in model.parameters())
        assert whole / 4 < plan.weights < whole / 2.3  # Some is repeated.
        assert_matches(llm, model)
    assert not bytes_by_device() - before


@slow
@pytest.mark.parametrize("name", ["bert", "mpnet", "distilbert", "electra", "modernbert-biased"])
def test_an_encoder_with_a_classifier(tmp_path, name):
    import torch

    changes = CHANGES.get(name, {})
    model = support.random_checkpoint(name, tmp_path, "ForSequenceClassification", **changes)
    prompts = random_prompts([5, 90])
    outputs = tiny_llm(str(tmp_path), tensor_parallel_size=4).classify(prompts, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = model(torch.tensor([prompt])).logits[0].softmax(0).detach()
        np.testing.assert_allclose(output.outputs.probs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen2", "auto"),
        pytest.param("phi3", "auto", marks=slow),
        pytest.param("deepseek_v3", "auto", marks=slow),
        pytest.param("granitemoehybrid-dense", "auto", marks=slow),
        pytest.param("qwen3", "interpret", marks=slow),
    ],
)
def test_adapters_match_peft(tmp_path, name, backend):
    import peft

    model = saved(name, tmp_path / "base")
    settings = {
        "enable_lora": True,
        "attention_backend": backend,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 8,
    }
    llm = tiny_llm(str(tmp_path / "base"), tensor_parallel_size=4, **settings)
    request = random_adapter(llm, 1)
    request.peft_config["lora_alpha"] = 1600
    llm.export_lora(request, tmp_path / "adapter")
    assert_matches(
        llm, peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), lora_request=request
    )
    [best] = token_ids(run(llm, [[1, 2]], greedy(2)))
    assert token_ids(run(llm, [[1, 2]], SamplingParams(top_k=1, top_p=0.9, max_tokens=2))) == [best]


def test_a_shard_reads_only_its_slices(tmp_path, monkeypatch):
    saved("mistral", tmp_path)
    reader, sizes = Checkpoint.reader, collections.defaultdict(list)

    def watched(checkpoint, name):
        def read(index):
            sizes[name].append((piece := reader(checkpoint, name)(index)).size)
            return piece

        return read

    monkeypatch.setattr(Checkpoint, "reader", watched)
    tiny_llm(str(tmp_path), tensor_parallel_size=4)
    assert sizes["model.layers.0.self_attn.k_proj.weight"] == [32 * 128] * 4
    assert sizes["model.layers.1.mlp.down_proj.weight"] == [128 * n for n in (21, 21, 21, 19)]
    assert sizes["lm_head.weight"] == [128 * n for n in (76, 76, 76, 73)]


@slow
def test_updates_gradients_sleep_and_checkpoints(tmp_path):
    model, folder = saved("qwen2", tmp_path / "base"), str(tmp_path / "base")
    llm, single = tiny_llm(folder, tensor_parallel_size=4, load_format="dummy"), tiny_llm(folder)
    llm.update_weights(model.state_dict())
    llm.sleep()
    llm.save(tmp_path / "saved")
    llm.wake_up()
    assert_matches(llm, model)
    llm.export(tmp_path / "exported")
    exported = type(model).from_pretrained(tmp_path / "exported").state_dict()
    assert all(tensor.equal(exported[name]) for name, tensor in model.state_dict().items())
    assert_matches(tiny_llm(str(tmp_path / "saved"), tensor_parallel_size=2), model)

    for engine in llm, single:
        gradient = jax.grad(lambda m: jax.nn.log_softmax(m(np.arange(9)))[:, 7].mean())(
            engine.model
        )
        engine.update_weights(jax.tree.map(lambda w, g: w + 0.01 * g, engine.model, gradient))
    for ours, expected in zip(
        *(jax.tree.leaves(engine.model) for engine in (llm, single)), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@slow
def test_every_other_program_agrees_with_one_device(tmp_path):
    saved("llama3", tmp_path)
    params = SamplingParams(
        n=2, seed=3, top_p=0.9, max_tokens=4, repetition_penalty=1.3, logit_bias={4: 2},
        allowed_token_ids=range(200), prompt_logprobs=1, hidden_states=[1],
        logits_processors=[lambda history, logits: logits.at[history.length].add(3.0)],
    )  # fmt: skip
    results, prompts = [], random_prompts([20])
    for size in 1, 4:
        llm = tiny_llm(
            str(tmp_path), tensor_parallel_size=size, pooler_config={"pooling_type": "MEAN"}
        )
        [output], [beams] = (
            run(llm, prompts, params),
            llm.beam_search(prompts, BeamSearchParams(2, 3)),
        )
        results.append(
            [
                [sample.token_ids for sample in output.outputs],
                output.outputs[1].hidden_states[1],
                [next(iter(position.values())).logprob for position in output.prompt_logprobs[1:]],
                [beam.tokens for beam in beams.sequences],
                llm.embed(prompts, use_tqdm=False)[0].outputs.embedding,
            ]
        )
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


@slow
def test_int8_and_bfloat16_stay_close_and_a_save_loses_nothing(tmp_path):
    model, folder, prompts = (
        saved("qwen2", tmp_path / "base"),
        str(tmp_path / "base"),
        random_prompts([20]),
    )
    [text] = random_prompts([120])
    exact = reference_logprobs(model, text)[np.arange(119), text[1:]]

    def error(llm):
        [scored] = llm.loglikelihood([(text[:1], text[1:])], use_tqdm=False)
        return np.sqrt(np.mean(np.square(scored.token_logprobs - exact)))

    for rounding in {"dtype": "bfloat16"}, {"quantization": "int8"}:
        llm = tiny_llm(folder, **(settings := {"tensor_parallel_size": 4, **rounding}))
        assert error(llm) < 1.25 * error(tiny_llm(folder, **rounding)) < 0.15
    llm.save(tmp_path / "saved")
    first, second = (
        run(each, prompts, greedy(3, logprobs=2, skip_reading_prefix_cache=True))[0].outputs
        for each in (llm, tiny_llm(str(tmp_path / "saved"), **settings))
    )
    assert first == second


@slow
def test_batch_invariance(tmp_path):
    saved("qwen2", tmp_path)
    settings = {"batch_invariant": True, "num_gpu_blocks_override": 10}
    assert_invariant(tiny_llm(str(tmp_path), tensor_parallel_size=4, **settings))


@slow
@pytest.mark.parametrize(
    ("shape", "names", "shards"),
    [((2, 2), ("model", "data"), 2), ((2,), ("x",), 2), ((1,), ("x",), 1)],
)
def test_the_callers_mesh(tmp_path, shape, names, shards):
    model, before = saved("qwen2", tmp_path), bytes_by_device()
    devices = jax.devices()[-np.prod(shape) :]
    mesh = jax.make_mesh(shape, names, devices=devices)
    with jax.set_mesh(mesh):
        llm = tiny_llm(str(tmp_path), mesh=mesh)
        assert_matches(llm, model)
        tokens = np.arange(8).reshape(2, 4)
        batch = jax.device_put(tokens, jax.P(names[-1]))
        logits = jax.jit(lambda m, x: m(x))(llm.model, batch)
        llm.update_weights(jax.grad(lambda m: m(batch).mean())(llm.model))
    np.testing.assert_allclose(
        np.asarray(logits)[1], support.reference_logits(model, [4, 5, 6, 7]), atol=2e-4
    )
    assert set(bytes_by_device() - before) == {device.id for device in devices}
    assert llm._core.model_runner.placement.shards == shards


def test_a_size_that_cannot_work_names_those_that_do(dummy):
    heads = {"num_attention_heads": 24, "num_key_value_heads": 6, "hidden_size": 96}
    for size in 4, 5, 6:
        with pytest.raises(
            ValueError, match=rf"one of \[1, 2, 3\] .*24 heads.*4 device.*got {size}"
        ):
            dummy(tensor_parallel_size=size, hf_overrides=heads)
    with pytest.raises(ValueError, match="the mesh's 2"):
        dummy(tensor_parallel_size=4, mesh=jax.make_mesh((2,), ("x",)))
    with pytest.raises(ValueError, match=r"jax\.sharding\.Mesh"):
        dummy(mesh=jax.devices())

    class Other(Llama):
        layer_class = type("OtherLayer", (LlamaLayer,), {})

    ModelRegistry.register_model("OtherForCausalLM", Other)
    with pytest.raises(ValueError, match=r"OtherLayer defines no splits"):
        dummy(tensor_parallel_size=2, hf_overrides={"architectures": ["OtherForCausalLM"]})


def test_steering_embeddings_and_the_lens(tmp_path):
    model = saved("qwen2", tmp_path)
    llm = tiny_llm(str(tmp_path), tensor_parallel_size=4, enable_prompt_embeds=True)
    prompts, settings = mixed_batch(128)
    assert_hooks_agree(llm, model, prompts[:6], settings[:6], tokens=3)
    assert_embeds_agree(llm, model)
    assert_lens_agrees(llm, model)


@slow
@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe", "gpt_oss"])
def test_sites_inside_layers(tmp_path, name):
    model = saved(name, tmp_path)
    llm = with_words(str(tmp_path), tensor_parallel_size=4, max_num_batched_tokens=32)
    assert_readings_agree(llm, model, tokens=3)
    if name == "qwen2":
        assert_grid_agrees(llm, model, "heads", length=7)
        assert_gradients_agree(llm, model)


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss"])
def test_adapters_on_experts_and_routed_experts(tmp_path, name):
    model, room = saved(name, tmp_path), {"max_expert_lora_rank": 3, "max_loras": 2}
    options = {"enable_lora": True, "enable_return_routed_experts": True, **room}
    llm = tiny_llm(str(tmp_path), tensor_parallel_size=4, **options)
    for output, adapted in zip(*assert_a_mixed_batch(llm, model, tmp_path), strict=True):
        assert_routed(adapted, output)


@slow
def test_an_adapters_gradients(tmp_path):
    model = saved("qwen2", tmp_path)
    llm = tiny_llm(str(tmp_path), tensor_parallel_size=4, enable_lora=True)
    assert_gradients_are_pefts(llm, model, tmp_path / "adapter")


@slow
@pytest.mark.parametrize(
    "config", [{"method": "mtp"}, {"model": True}, {"model": True, "draft_tensor_parallel_size": 1}]
)
def test_drafting_models(config, tmp_path, monkeypatch):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)
    head = ReferenceHead(saved("qwen3_5", tmp_path), tmp_path)
    config = config | ({"model": str(tmp_path)} if "model" in config else {})
    llm = with_drafter(str(tmp_path), config, tensor_parallel_size=4)
    tokens, accepted = assert_plain_outputs(llm, random_prompts([5, 30]), greedy(12, logprobs=1))
    if "model" in config:
        assert tokens == accepted
    else:
        drafts = record_drafts(llm, random_prompts([20], seed=2), greedy(8))
        assert drafts and all(draft == head.draft(its, len(draft)) for its, draft in drafts)


@slow
@pytest.mark.parametrize("family", [Eagle3, DFlash])
def test_a_heads_draft_logits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)
    fields = {"draft_vocab_size": 121} if family is Eagle3 else {}
    head = family(saved("qwen3", tmp_path, num_hidden_layers=7), tmp_path / "head", **fields)
    with showing_logits():
        assert_same(*assert_logits(engine_with(head, str(tmp_path), tensor_parallel_size=4), head))


@slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_pictures(name, tmp_path):
    own = Family.save(name, tmp_path)
    check_chunked_cached_and_preempted(own, tensor_parallel_size=2)


@slow
def test_sites_and_patterns_of_latent_attention(tmp_path):
    model = saved("glm4_moe_lite", tmp_path, hidden_size=320)
    assert_readings_agree(tiny_llm(tmp_path, tensor_parallel_size=4), model)
