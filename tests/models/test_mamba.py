"""What the families with Mamba-2 need beyond `test_families.py`, against transformers."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

from jaxllm import LLM, EngineArgs, SamplingParams, SteeringVector
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.lora.request import LoRARequest
from jaxllm.models.formats import Dense
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.lora.support import assert_scores, random_adapter
from tests.quantisation import support as quantisation
from tests.speculation.support import assert_any_draft_gives_plain_outputs, speculating
from tests.steering.support import direction, hooked
from tests.steering.test_everywhere import with_words
from tests.support import greedy, random_checkpoint, random_prompts, run, tiny_llm

PROMPTS = random_prompts([1, 30, 7, 45], shared=35)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def nemotron(checkpoint):
    """Its layers are Mamba, MLP, attention, Mamba and MLP."""
    folder, model = checkpoint("nemotron_h")
    with tiny_llm(folder, num_gpu_blocks_override=9) as llm:
        yield llm, model


def tensors_in(folder):
    from safetensors.numpy import load_file

    return {n: t for path in Path(folder).glob("*.safetensors") for n, t in load_file(path).items()}


def as_published(source, folder, tensors=(), **fields):
    """Copies a Nemotron, with its configuration in the form that NVIDIA publishes."""
    from safetensors.numpy import save_file

    config = json.loads(Path(source, "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5, "rope_theta": 10000}
    config |= {"time_step_limit": [0.0, float("inf")], "partial_rotary_factor": 1.0, **fields}
    stored = tensors_in(source) | dict(tensors)
    assert "backbone.layers.0.mixer.in_proj.weight" in stored
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return folder


def test_only_attention_has_pages_and_only_mamba_states(nemotron):
    cache = nemotron[0]._core.model_runner._structure
    assert len(cache.kv_cache_types(1)) == 1 and len(cache.state_types(1)) == 2


def test_each_layer_offers_the_sites_of_its_own_mixer(nemotron):
    import torch

    llm, model = nemotron
    vectors = [
        SteeringVector((0, "heads", 1), direction(0, 37), mode="replace"),
        SteeringVector((1, "mlp"), direction(1), positions="generated"),
        SteeringVector((2, "attention"), direction(2), mode="ablate"),
        SteeringVector(4, direction(3), positions=[3, -1]),
    ]
    reads, end = [(3, "heads"), (-1, "mlp")], len(PROMPTS[1])
    options = {"prompt_hidden_states": reads, "prompt_attentions": [0], "logprobs": 3}
    [output] = run(llm, PROMPTS[1], greedy(3, steering_vectors=vectors, **options))
    with hooked(model, vectors, end, reads) as found:
        assert_scores(model, output)
    for name in reads:
        np.testing.assert_allclose(output.prompt_hidden_states[name], found[name][:end], atol=1e-3)
    with hooked(model, vectors, end), torch.no_grad():
        [pattern] = model(torch.tensor([PROMPTS[1]]), output_attentions=True).attentions
    np.testing.assert_allclose(output.prompt_attentions[0], pattern[0], atol=2e-4)
    for site, layers in ((0, "mlp"), "1, 4"), ((1, "heads", 0), "0, 2, 3"):
        with pytest.raises(ValueError, match=rf"a layer that has '{site[1]}'.*\[{layers}\]"):
            run(llm, [1], greedy(1, hidden_states=[site]))
        with pytest.raises(ValueError, match="a layer that has"):
            llm.model([1], steering_vectors=[SteeringVector(site, direction(0))])


@slow
@pytest.mark.parametrize(
    ("part", "lacking"), [("mlp", [0, 2, 3]), ("heads", [1, 4]), ("residual", [])]
)
def test_a_grid_of_patches_has_nan_where_a_layer_lacks_the_part(checkpoint, part, lacking):
    folder, model = checkpoint("nemotron_h")
    llm = with_words(folder)
    source, target = random_prompts([6, 6])
    grid = llm.patch(source, target, [" t7"], part=part, use_tqdm=False)
    assert np.isnan(grid.logprobs).any(axis=(1, 2)).nonzero()[0].tolist() == lacking
    for layer in {*range(5)} - {*lacking}:
        name, at = ((layer, part, 5), range(6)) if part == "heads" else ((layer, part), [5])
        with hooked(model, [], 0, [name]) as states:
            support.reference_logprobs(model, source)
        patch = SteeringVector(name, states[name][at], positions=[*at], mode="replace")
        with hooked(model, [patch], 6):
            expected = support.reference_logprobs(model, target)[-1, 7]
        assert grid.logprobs[layer, 5, 0] == pytest.approx(expected, abs=1e-3)


@slow
def test_a_last_layer_without_a_cache_runs_only_for_the_tokens_that_are_read(checkpoint):
    folder, model = checkpoint("nemotron_h")
    llm = tiny_llm(folder, max_num_batched_tokens=512, max_model_len=256)
    assert llm._core.model_runner._programs.last_layer_bucket(512)
    for output in run(llm, random_prompts([200, 180, 100]), greedy(3, logprobs=5)):
        assert_scores(model, output)


@slow
@pytest.mark.parametrize("name", ["nemotron_h", "granitemoehybrid-dense"])
def test_limits_on_the_time_step_hold_in_prompts_and_in_decoding(checkpoint, tmp_path, name):
    model = random_checkpoint(name, tmp_path, time_step_limit=(0.3, 0.9))
    [output] = run(tiny_llm(tmp_path), PROMPTS[1], greedy(8, logprobs=5))
    assert_scores(model, output)
    with pytest.raises(AssertionError):
        assert_scores(checkpoint(name)[1], output)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nemotron_h-moe", {}),
        ("granitemoehybrid", {"attention_backend": "xla"}),
        ("nemotron_h", {"batch_invariant": True, "max_num_seqs": 8}),
    ],
)
def test_any_draft_gives_the_plain_outputs(checkpoint, name, options):
    folder, model = checkpoint(name)
    llm = tiny_llm(folder, **speculating(**options))
    params = [greedy(30, logprobs=1)] * 3 + [SamplingParams(seed=1, max_tokens=40, n=2)]
    exact = {"tolerance": 0} if options.get("batch_invariant") else {}
    expected = assert_any_draft_gives_plain_outputs(llm, PROMPTS, params, **exact)
    support.assert_greedy(model, expected[:3], 30)


@slow
def test_a_nemotron_drafts_for_granite(checkpoint):
    (folder, model), drafter = checkpoint("granitemoehybrid-dense"), checkpoint("nemotron_h")[0]
    config = {"model": str(drafter), "num_speculative_tokens": 3}
    outputs = run(tiny_llm(folder, speculative_config=config), PROMPTS, greedy(12))
    support.assert_greedy(model, outputs, 12)


@slow
def test_beams(nemotron):
    llm, model = nemotron
    prompts = [{"prompt_token_ids": PROMPTS[0]}]
    [output] = llm.beam_search(prompts, BeamSearchParams(beam_width=2, max_tokens=5))
    for beam in output.sequences:
        rows = support.reference_logprobs(model, beam.tokens)[-6:-1]
        assert beam.cum_logprob == pytest.approx(rows[range(5), beam.tokens[-5:]].sum(), abs=1e-3)


@slow
def test_padding_on_either_side_changes_no_logit(nemotron):
    (llm, model), ids = nemotron, PROMPTS[3]
    tokens, mask = np.array([[[0] * 5 + n, n + [0] * 5] for n in (ids, [1] * len(ids))])
    found = np.asarray(llm.model(tokens, mask))[mask == 1].reshape(2, len(ids), -1)
    np.testing.assert_allclose(found, [support.reference_logits(model, ids)] * 2, atol=3e-4)


@slow
def test_nvidias_names_serve_checkpoints_adapters_and_updates(checkpoint, tmp_path, caplog):
    import peft
    from safetensors.numpy import load_file, save_file

    source, base = checkpoint("nemotron_h")
    head = {"mtp.layers.0.enorm.weight": np.ones(96, "f4")}
    folder = as_published(source, tmp_path / "model", head, num_nextn_predict_layers=1)
    model = random_adapter(base, tmp_path / "adapter", target_modules=["in_proj", "up_proj"])
    factors = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    save_file({n.replace("model.layers", "backbone.layers"): t for n, t in factors.items()}, path)
    llm, request = tiny_llm(folder, enable_lora=True), LoRARequest("a", 1, tmp_path / "adapter")
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
    llm.update_weights(tensors_in(source))
    [output] = run(llm, PROMPTS[1], greedy(3, logprobs=5), lora_request=request)
    assert_scores(model, output)
    llm.export_lora(request, tmp_path / "back")
    assert_scores(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "back"), output)
    llm.export(tmp_path / "exported")
    assert head.keys() < tensors_in(tmp_path / "exported").keys()


def test_a_quantised_configuration_and_kv_scales_may_have_nvidias_names(checkpoint, tmp_path):
    skipped = ["backbone.layers.3.mixer.in_proj", "backbone.layers.2*"]
    config = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": skipped}
    source = checkpoint("nemotron_h")[0]
    folder = as_published(source, tmp_path / "fp8", quantization_config=config)
    mixers = [layer.mixer for layer in describe_model(EngineArgs(folder))[1].layers]
    matrices = mixers[0].projection, mixers[2].qkv, mixers[3].projection, mixers[3].output
    assert [isinstance(each.format, Dense) for each in matrices] == [False, True, True, False]
    names = (f"backbone.layers.2.mixer.{part}_proj.{part}_scale" for part in "kv")
    scales = dict(zip(names, np.array([[0.25], [0.5]], "f4"), strict=True))
    llm = tiny_llm(as_published(source, tmp_path / "scaled", scales), kv_cache_dtype="fp8")
    assert llm.model.layers[2].kv_scales().tolist() == [0.25, 0.5]


@slow
@pytest.mark.parametrize(
    ("name", "format"), [("nemotron_h-moe", "fp8-channel"), ("granitemoehybrid-dense", "gptq")]
)
def test_a_quantised_checkpoint_and_its_save(checkpoint, tmp_path, name, format):
    source, pattern = checkpoint(name)[0], r"_proj\.weight"
    folder, model = quantisation.quantised_pair(source, tmp_path, format, pattern)
    with tiny_llm(folder) as llm:
        quantisation.assert_scores(llm, model)
        llm.save(tmp_path / "saved")
    quantisation.assert_scores(tiny_llm(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp"]}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": "M*"}, "layers_block_type"),
        ("nemotron_h", {"num_hidden_layers": 3}, "layers_block_type"),
        ("nemotron_h", {"sliding_window": 8}, None),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, None),
        ("nemotron_h", {"n_groups": 4}, None),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, None),
        ("nemotron_h-moe", {"n_shared_experts": 2}, None),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 2}, None),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, None),
    ],
)
def test_a_field_that_cannot_be_followed_is_named(checkpoint, name, changes, field):
    with pytest.raises(ValueError, match=field or next(iter(changes))):
        tiny_llm(checkpoint(name)[0], hf_overrides=changes)


@slow
def test_the_published_granite_4_without_mamba(caplog):
    import torch
    from transformers import AutoModelForCausalLM

    name = "ibm-granite/granite-4.0-350m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with LLM(name, dtype="float32", **support.TIGHT) as llm:
        [output] = run(llm, "The capital of France is", greedy(12, logprobs=3))
    assert "Paris" in output.outputs[0].text
    assert_scores(model, output, 1e-3)
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
