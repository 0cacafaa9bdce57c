"""Adapters against PEFT."""

import copy

import numpy as np
import pytest

from jaxllm import LLM, PoolingParams, SamplingParams
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.lora.support import assert_scores, random_adapter
from tests.support import (
    compilations,
    drain,
    greedy,
    random_prompts,
    reference_logprobs,
    run,
    tiny_llm,
)

STYLES = [
    {},
    {"r": 16, "lora_alpha": 16, "use_rslora": True},
    {"r": 1, "target_modules": ["k_proj", "up_proj"]},
    {"layers_to_transform": [1], "target_modules": ["q_proj", "v_proj", "down_proj"]},
    {
        "rank_pattern": {"proj": 2, "q_proj": 3, r"1\.mlp\.\w+": 16},
        "alpha_pattern": {"o_proj": 40, r"^model\.layers\.0\..*": 5},
    },
]


def test_a_mixed_batch_with_more_adapters_than_slots_compiles_nothing(adapted, tmp_path):
    (llm, base), rng = adapted, np.random.default_rng(0)
    models = [
        base,
        *(random_adapter(base, tmp_path / str(n), n, **s) for n, s in enumerate(STYLES, 1)),
    ]
    requests = [None, *(LoRARequest(f"a{n}", n, tmp_path / str(n)) for n in range(1, 6))]
    prompts, params = random_prompts(rng.integers(1, 50, 18), shared=35), greedy(42, logprobs=-1)
    run(llm, prompts, params)
    run(llm, prompts[0], params)
    before = llm._core.scheduler.preemptions
    with compilations() as compiled:
        outputs = run(llm, prompts, params, lora_request=requests * 3, priority=[1, 1, 0] * 6)
    assert not compiled and llm._core.scheduler.preemptions > before
    for model, request, output in zip(models * 3, requests * 3, outputs, strict=True):
        assert output.lora_request is output.outputs[0].lora_request is request
        assert_scores(model, output)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[
            (name, {})
            for name in ("llama-linear-biased", "qwen3", "mistral", "gemma3", "phi3", "gpt2")
        ],
        pytest.param("gemma2", {}, marks=pytest.mark.slow),
        ("qwen2", {"dtype": "bfloat16"}),
        pytest.param("qwen2", {"attention_backend": "xla"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_linear_layer_of_every_family(checkpoint, tmp_path, name, options):
    folder, base = checkpoint(name)
    model, [prompt] = random_adapter(base, tmp_path), random_prompts([32])
    llm = tiny_llm(folder, enable_lora=True, **options)
    [output] = run(llm, prompt, greedy(1, logprobs=20), lora_request=LoRARequest("a", 1, tmp_path))
    assert_scores(model, output, 0.15 if "dtype" in options else 3e-4)
    with pytest.raises(AssertionError):
        assert_scores(base, output, 0.15 if "dtype" in options else 0.01)


def test_the_prefix_cache_is_keyed_on_content(adapted, tmp_path):
    (llm, base), [prompt] = adapted, random_prompts([80], seed=23)
    first, second = (random_adapter(base, tmp_path / str(n), n) for n in (1, 2))
    first.save_pretrained(tmp_path / "3")
    for model, number, cached in (base, 0, 0), (first, 1, 0), (second, 2, 0), (first, 3, 79):
        request = LoRARequest("same", number, tmp_path / str(number)) if number else None
        [output] = run(llm, prompt, greedy(2, logprobs=5), lora_request=request)
        assert_scores(model, output)
        assert output.num_cached_tokens == cached


def test_arrays_in_memory_and_their_export(adapted, tmp_path):
    import jax.numpy as jnp
    import peft

    (llm, base), [prompt] = adapted, random_prompts([20])
    model = random_adapter(base, **STYLES[4])
    tensors, config = peft.get_peft_model_state_dict(model), model.peft_config["default"]
    plain = random_adapter(base, target_modules=["v_proj"])
    bare = {
        name.removeprefix("base_model.model.model."): jnp.array(tensor.detach())
        for name, tensor in plain.named_parameters()
        if "lora" in name
    }
    for expected, request in (
        (model, LoRARequest("a", 1, lora_tensors=tensors, peft_config=config)),
        (plain, LoRARequest("b", 2, lora_tensors=bare, peft_config={"r": 8, "lora_alpha": 12})),
    ):
        [output] = run(llm, prompt, greedy(3, logprobs=5), lora_request=request)
        assert_scores(expected, output)
        llm.export_lora(request, tmp_path / request.name)
        assert_scores(
            peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / request.name), output
        )


def test_every_call_takes_an_adapter(adapted, tmp_path):
    import torch

    (llm, base), [prompt] = adapted, random_prompts([20])
    model, options = random_adapter(base, tmp_path), {"lora_request": LoRARequest("a", 1, tmp_path)}
    rows = reference_logprobs(model, prompt)
    [scored] = llm.loglikelihood([(prompt[:-1], prompt[-1:])], **options)
    assert scored.logprob == pytest.approx(rows[-2, prompt[-1]], abs=3e-4)
    [beams] = llm.beam_search([prompt], BeamSearchParams(2, 1), **options)
    assert beams.sequences[0].cum_logprob == pytest.approx(rows[-1].max(), abs=3e-4)
    assert_scores(model, list(llm.stream([prompt], greedy(2, logprobs=1), **options))[-1])
    [embedded] = llm.embed(prompt, PoolingParams(use_activation=False), **options)
    state = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0, -1]
    assert embedded.outputs.embedding == pytest.approx(state.tolist(), abs=3e-4)


def test_an_encoder_whose_adapter_brings_its_own_classifier(tmp_path):
    import peft
    import torch

    base = support.random_checkpoint("bert", tmp_path / "base", "ForSequenceClassification")
    model = random_adapter(
        base, tmp_path / "a", task_type="SEQ_CLS", target_modules=["query", "dense"]
    )
    llm, prompts = tiny_llm(tmp_path / "base", enable_lora=True), random_prompts([9, 30])
    requests = [LoRARequest("a", 1, tmp_path / "a"), None]
    outputs = llm.classify(prompts, PoolingParams(use_activation=False), lora_request=requests)
    llm.export_lora(requests[0], tmp_path / "again")
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "again")
    for expected, prompt, output in zip((model, base), prompts, outputs, strict=True):
        logits = expected(torch.tensor([prompt])).logits[0].tolist()
        assert output.outputs.probs == pytest.approx(logits, abs=2e-4)


@pytest.mark.slow
def test_a_real_model_through_the_engine_and_chat(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(support.SMOL, dtype=torch.float32)
    model = random_adapter(base, tmp_path, **STYLES[1], target_modules=["q_proj", "v_proj"])
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 64}
    llm = LLM(support.SMOL, dtype="float32", enable_lora=True, max_loras=1, **sizes)
    engine, params = llm.llm_engine, SamplingParams(temperature=0.0, max_tokens=4, logprobs=3)
    requests = [
        None,
        LoRARequest("sql-lora", 1, str(tmp_path)),
        LoRARequest("sql-lora2", 2, str(tmp_path)),
    ]
    outputs = []
    for number, request in enumerate(requests):
        engine.add_request(f"req-{number}", "A robot may not", params, lora_request=request)
        outputs += engine.step()
    outputs = [output for output in outputs + drain(engine) if output.finished]
    outputs += llm.chat([{"role": "user", "content": "Hi"}], params, False, requests[1])
    assert len(outputs) == 4
    for output in outputs:
        assert_scores(model if output.lora_request else base, output, 2e-3)
