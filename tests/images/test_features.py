"""Pictures together with the engine's other features, against transformers and PEFT."""

import copy
import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm import PoolingParams, SamplingParams, SteeringVector
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.engine.startup import build
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.vision.tower import TowerRunner
from jaxllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from tests.images.support import FAMILIES, Family, picture, scoring, with_pictures
from tests.images.test_families import check_chunked_cached_and_preempted, mixed
from tests.lora.support import random_adapter
from tests.quantisation.support import FORMATS, quantised_tensors, write_folder
from tests.speculation.test_models import ReferenceHead
from tests.support import run

pytestmark = pytest.mark.slow
WIDE, TALL = picture(67, 41), picture(29, 53)


def one(own):
    return with_pictures(f"See {own.mark}, and {own.mark} too.", WIDE, TALL)


def reloaded(own, folder):
    from transformers import AutoModelForImageTextToText

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32", **plain)
    return dataclasses.replace(own, folder=folder, model=model)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "gemma4-moe"])
@pytest.mark.parametrize("options", [{"attention_backend": "xla"}, {"async_scheduling": False}])
def test_other_backends_and_the_plain_loop(family, name, options):
    check_chunked_cached_and_preempted(family(name), **options)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_batch_invariant_gives_the_same_bits(family, name):
    own = family(name)
    llm = own.llm(batch_invariant=True, enable_prefix_caching=False)
    own.check(mixed(own), together := run(llm, mixed(own), scoring()))
    for prompt, output in zip(mixed(own), together, strict=True):
        llm._core.model_runner.images.release()
        assert run(llm, prompt, scoring())[0].outputs[0].logprobs == output.outputs[0].logprobs


def test_samples_and_constraints(family):
    own = family("qwen3_vl")
    llm = own.llm(override_generation_config={"eos_token_id": 300})
    digits = StructuredOutputsParams(regex="[0-9]{3}")
    params = [scoring(5, n=3, temperature=1.0, seed=0), scoring(5, structured_outputs=digits)]
    several, constrained = run(llm, [one(own)] * 2, params)
    own.check([one(own)], [several])
    assert len({tuple(each.token_ids) for each in several.outputs}) == 3
    [sample], digit_ids = constrained.outputs, own.tokenizer.encode("0123456789")
    ids, result = own.forward(one(own), sample.token_ids[:2])
    best = result.logits[0, len(ids) - 1 :, digit_ids].argmax(dim=1).tolist()
    assert sample.text == "".join(map(str, best))


def test_a_burst_keeps_each_sequences_rotary_shift(family, monkeypatch):
    own = family("qwen3_vl")
    llm, bursts = own.llm(spec_method="none", max_num_seqs=2), []
    runner, prompts = llm._core.model_runner, [one(own), with_pictures(own.mark, TALL)]
    monkeypatch.setattr(llm._core.loop.bursts, "plan", _always_bursts)
    execute = runner.execute_burst
    monkeypatch.setattr(runner, "execute_burst", lambda *a: bursts.append(1) or execute(*a))
    outputs = run(llm, prompts, [scoring(n, logit_bias=None) for n in (7, 13)])
    own.check(prompts, outputs)
    assert bursts


def _always_bursts(scheduler, first):
    if not first.only_decodes or (count := scheduler.room_for_steps(first, 4)) < 2:
        return []
    return [first, *scheduler.schedule_ahead(first, count - 1)]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_draft_model_changes_nothing(family, name, monkeypatch):
    own = family(name)
    monkeypatch.setattr(Speculator, "_gain", lambda _, __, drafted, *___: 1.0 + drafted)
    config = {"model": str(own.folder), "num_speculative_tokens": 2}
    llm = own.llm(speculative_config=config, async_scheduling=False, disable_log_stats=False)
    own.check(mixed(own), run(llm, mixed(own), scoring(8)))
    assert next(m.value for m in llm.get_metrics() if m.name.endswith("num_draft_tokens"))


def test_qwens_own_head_drafts_after_pictures(tmp_path, monkeypatch):
    own = Family.save("qwen3_5", tmp_path, max_shard_size="200KB")
    ReferenceHead(
        SimpleNamespace(model=own.model.model.language_model, config=own.model.config.text_config),
        tmp_path,
    )
    monkeypatch.setattr(Speculator, "_gain", lambda _, __, drafted, *___: 1.0 + drafted)
    llm = own.llm(spec_method="mtp", async_scheduling=False, disable_log_stats=False)
    own.check(mixed(own), run(llm, mixed(own), scoring(8)))
    assert next(m.value for m in llm.get_metrics() if m.name.endswith("num_draft_tokens"))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_hidden_states_and_steering(family, name):
    import torch

    own, vector = family(name), np.random.default_rng(0).normal(size=96).astype("f4")
    layers, steering = [0, 1, 2, 3], [SteeringVector(layer=1, vector=vector)]
    params = scoring(2, prompt_hidden_states=layers, steering_vectors=steering)
    steered, plain = run(
        own.llm(), [one(own)] * 2, [params, scoring(2, prompt_hidden_states=layers)]
    )
    expected = own.forward(one(own), output_hidden_states=True)[1].hidden_states
    for n in layers:
        np.testing.assert_allclose(plain.prompt_hidden_states[n], expected[n][0], atol=2e-3)
    first = own.model.model.language_model.layers[0]
    with first.register_forward_hook(lambda _, __, x: x + torch.tensor(vector)):
        own.check([one(own)], [steered])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_scoring_pooling_and_beams(family, name):
    own = family(name)
    llm, prompt, ending = own.llm(), one(own), own.tokenizer.encode(" Yes")
    ids, result = own.forward(prompt, ending, output_hidden_states=True)
    logprobs = log_softmax(result.logits[0].double().numpy(), axis=1)
    chosen = logprobs[np.arange(len(logprobs) - 1), [*ids, *ending][1:]]
    [score, _] = llm.loglikelihood([(prompt, " Yes"), (prompt, " No")], use_tqdm=False)
    assert score.logprob == pytest.approx(chosen[-len(ending) :].sum(), abs=1e-3)
    [output] = run(llm, prompt, scoring(1, prompt_logprobs=0))
    found = [its[t].logprob for its, t in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    np.testing.assert_allclose(found, chosen[: len(found)], atol=3e-4)
    [embedded] = llm.embed(prompt, PoolingParams(use_activation=False), use_tqdm=False)
    last = result.hidden_states[-1][0, len(ids) - 1]
    np.testing.assert_allclose(embedded.outputs.embedding, last, atol=1e-3)
    [same, other] = llm.score(prompt, [prompt, with_pictures(own.mark, TALL)], use_tqdm=False)
    assert same.outputs.score == pytest.approx(1, abs=1e-4) != other.outputs.score
    for beam in llm.beam_search(prompt, BeamSearchParams(2, 3))[0].sequences:
        tokens = beam.tokens[len(ids) :]
        rows = log_softmax(own.forward(prompt, tokens[:-1])[1].logits[0, -3:].numpy(), axis=1)
        assert beam.cum_logprob == pytest.approx(rows[range(3), tokens].sum(), abs=1e-3)
    with pytest.raises(ValueError, match="A continuation takes text"):
        llm.loglikelihood([("a", prompt)])


def test_an_adapter_runs_unless_it_changes_the_tower(family, tmp_path):
    own = family("idefics3")
    llm, prompt = own.llm(enable_lora=True), one(own)
    model = random_adapter(own.model, tmp_path / "text", target_modules=["gate_proj", "o_proj"])
    adapted, plain = run(
        llm, [prompt] * 2, scoring(), lora_request=[LoRARequest("a", 1, tmp_path / "text"), None]
    )
    own.check([prompt], [adapted], model=model)
    own.check([prompt], [plain])
    model = random_adapter(own.model, tmp_path / "both", target_modules=["q_proj"])
    both = LoRARequest("both", 2, tmp_path / "both")
    own.check(["Text."], run(llm, "Text.", scoring(), lora_request=both), model=model)
    with pytest.raises(ValueError, match=r"'both'.*changes the vision tower"):
        run(llm, prompt, scoring(), lora_request=both)


def test_sleep_frees_the_tower_and_an_update_reaches_it(family, tmp_path):
    own = family("qwen3_vl")
    llm, prompt, changed = own.llm(), one(own), copy.deepcopy(own.model)
    run(llm, prompt, scoring(1))
    llm.sleep(level=2)
    assert not any(llm._core.model_runner.images.store.arrays)
    llm.wake_up()
    llm.update_weights(own.model.state_dict().items())
    own.check([prompt], run(llm, prompt, scoring()))
    for tensor in changed.model.visual.parameters():
        tensor.data *= 0.9
    llm.update_weights({k: v for k, v in changed.state_dict().items() if "visual" in k})
    own.check([prompt], run(llm, prompt, scoring()), model=changed)
    llm.sleep()
    llm.wake_up()
    own.check([prompt], outputs := run(llm, prompt, scoring()), model=changed)
    llm.export(tmp_path)
    reloaded(own, tmp_path).check([prompt], outputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_saves_and_exports_take_pictures(family, name, tmp_path):
    own, saved = family(name), tmp_path / "saved"
    own.llm().save(saved)
    llm, prompt = dataclasses.replace(own, folder=saved).llm(), one(own)
    llm.save(saved)  # This replaces the snapshot, before the tower has been read from it.
    own.check([prompt], outputs := run(llm, prompt, scoring()))
    llm.export(tmp_path / "exported")
    reloaded(own, tmp_path / "exported").check([prompt], outputs)


@pytest.mark.parametrize("format", ["awq", "nf4", "fp8-channel"])
@pytest.mark.parametrize("pattern", [r"text_model.*layers.*weight", r"\.layers\..*weight"])
def test_a_quantised_checkpoint_with_or_without_its_tower(tmp_path, format, pattern):
    wide = {"hidden_size": 64, "intermediate_size": 64}
    own = Family.save("idefics3", tmp_path / "base", {"intermediate_size": 64}, wide)
    packed, plain = quantised_tensors(own.folder, format, pattern)
    write_folder(own.folder, tmp_path / "packed", packed, quantization_config=FORMATS[format][1])
    own = reloaded(own, write_folder(own.folder, tmp_path / "plain", plain))
    dataclasses.replace(own, folder=tmp_path / "packed").llm().save(tmp_path / "saved")
    for folder in "packed", "saved":
        llm = dataclasses.replace(own, folder=tmp_path / folder).llm()
        own.check([one(own)], run(llm, one(own), scoring()), 1e-3)


def test_an_error_inside_the_tower_loses_nothing(qwen, monkeypatch):
    own, llm = qwen
    run(llm, with_pictures(own.mark, picture(9, 9)), scoring(1))
    llm.enqueue(mixed(own), scoring())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._core.model_runner.images._runner, "finish", _interrupt)
        llm.wait_for_completion(use_tqdm=False)
    own.check(mixed(own), llm.wait_for_completion(use_tqdm=False))


def _interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma4", "gemma4_unified", "llava"])
def test_the_tower_stays_within_its_plan(family, name, backend, monkeypatch):
    """The compiler's own figures for each program, and what is alive while one runs."""
    own, temporaries, alive = family(name), [], []
    llm, start = own.llm(attention_backend=backend, max_num_batched_tokens=80), TowerRunner.__init__
    run(llm, "Text.", scoring(1))

    def measured(program):
        def call(*arguments):
            analysis = program.lower(*arguments).compile().memory_analysis()
            temporaries.append(analysis.temp_size_in_bytes)
            result = program(*arguments)
            alive.append(sum(array.nbytes for array in jax.live_arrays()))
            return result

        return call

    def measuring(self, *arguments):
        start(self, *arguments)
        for key in {"embed", "project", "finish"} & vars(self).keys():
            setattr(self, key, measured(getattr(self, key)))
        self.merges = list(map(measured, self.merges))

    monkeypatch.setattr(TowerRunner, "__init__", measuring)
    before, sizes = sum(a.nbytes for a in jax.live_arrays()), llm._core.model_runner.images.sizes
    run(llm, mixed(own), scoring(1))
    assert 0 < max(temporaries) <= sizes.temporary_bytes
    assert max(alive) - before + max(temporaries) <= llm.memory_plan.vision


def test_the_tower_gives_way_where_only_text_fits(family, monkeypatch, caplog):
    own = family("idefics3")
    with own.llm(language_model_only=True) as llm:
        needed = llm.memory_plan.total
    monkeypatch.setattr(build, "free_bytes", lambda _: int(needed / 0.95) + 99)
    llm = own.llm()
    own.check(["Text."], run(llm, "Text.", scoring()))
    assert "no room for the vision tower" in caplog.text
    with pytest.raises(ValueError, match="no room for the vision tower"):
        run(llm, one(own), scoring())


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_patterns_and_patches_inside_a_picture(family, name):
    """Gemma's picture tokens see each other, so a patch also changes those before it."""
    import torch

    own = family(name)
    llm, labels = own.llm(max_num_batched_tokens=256), ["a", "b"]
    source, target = (with_pictures(f"ab{own.mark}cd ", picture(32, 32, n)) for n in (0, 1))
    ids, layer = (
        [own.tokenizer.encode(x)[0] for x in labels],
        own.model.model.language_model.layers[0],
    )
    reading = SamplingParams(max_tokens=0, prompt_hidden_states=[0], prompt_attentions=[0, 1])
    [read], plain = run(llm, [source], reading), own.forward(source, output_attentions=True)[1]
    for n, weights in read.prompt_attentions.items():
        np.testing.assert_allclose(weights, plain.attentions[n][0], atol=2e-4)

    def expected(at):
        def patch(_, args):
            args[0][0, at] = torch.tensor(read.prompt_hidden_states[0][at])

        with layer.register_forward_pre_hook(patch):
            return own.forward(target)[1].logits[0, -1].log_softmax(-1)[ids].numpy()

    grid = llm.patch(source, target, labels, use_tqdm=False)
    np.testing.assert_allclose(
        grid.logprobs[0], [*map(expected, range(len(grid.token_ids)))], atol=1e-3
    )
    llm.reset_prefix_cache()  # Steering the picture's end must leave no page for a plain request.
    late = SteeringVector(0, read.prompt_hidden_states[0][-5], positions=[-5], mode="replace")
    llm.select([target], labels, steering_vectors=late, use_tqdm=False)
    found = llm.select([target], labels, use_tqdm=False).logprobs[0]
    np.testing.assert_allclose(found, expected([]), atol=1e-3)
