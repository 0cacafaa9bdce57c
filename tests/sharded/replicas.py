"""Replicas against one engine and transformers. `test_on_four_devices.py` runs these."""

import asyncio
import copy
import itertools
import json
import os
import random
import signal

import jax
import numpy as np
import pytest

from jaxllm import AsyncLLM, EngineArgs, SamplingParams, cli
from jaxllm.engine.speculation.speculator import Acceptance
from jaxllm.lora.request import LoRARequest
from jaxllm.models.loader import loading
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.runner.devices import choice
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.runner.step import functions
from jaxllm.runner.weight_copy import WeightCopy
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.images.support import Family, scoring
from tests.images.test_families import mixed
from tests.lora.support import assert_scores, random_adapter
from tests.models.routers import assert_routed
from tests.replies.support import build
from tests.server.support import client_of
from tests.speculation.heads import Eagle3
from tests.speculation.support import counters, speculating
from tests.support import assert_idle, drain, greedy, random_prompts, run, tiny_llm

slow = pytest.mark.slow
PROMPTS = [*random_prompts([1, 60, 17, 33, 5, 48]), *random_prompts([3, 9, 20], seed=1, shared=40)]
OPTIONS = {"num_gpu_blocks_override": 9, "enable_lora": True, "disable_log_stats": False}


@pytest.fixture(scope="module")
def engines(checkpoint):
    """Four replicas, one engine, and transformers' model."""
    folder, model = checkpoint("qwen2")
    return tiny_llm(folder, data_parallel_size=4, **OPTIONS), tiny_llm(folder, **OPTIONS), model


@pytest.fixture
def runs_on(monkeypatch):
    """Collects the devices that each prompt has begun on."""
    execute, found = ModelRunner.execute_model, {}

    def noting(runner, scheduled):
        for seq in scheduled.new_sequences:
            found.setdefault(tuple(seq.prompt.tolist()), set()).add(runner.placement.devices[0].id)
        return execute(runner, scheduled)

    monkeypatch.setattr(ModelRunner, "execute_model", noting)
    return found


def samples(outputs):
    return [[each.token_ids for each in output.outputs] for output in outputs]


def assert_right_on_every_replica(llm, model, **options):
    outputs = run(llm, PROMPTS, greedy(6, logprobs=3), **options)
    for output in outputs:
        assert_scores(model, output)
    assert_idle(llm)


def test_outputs_their_order_and_their_seeds_are_one_engines(checkpoint, runs_on):
    folder, model = checkpoint("qwen2")
    many, one = (tiny_llm(folder, data_parallel_size=n, seed=7, **OPTIONS) for n in (4, 1))
    prompts, params = [*PROMPTS, *PROMPTS[:2]], SamplingParams(n=3, max_tokens=40, logprobs=1)
    outputs = run(many, prompts, params)
    assert set().union(*runs_on.values()) == {0, 1, 2, 3}
    assert samples(outputs) == samples(run(one, prompts, params))
    assert sum(each.preemptions for each in many._core.replicas.schedulers)
    metrics = {each.name: each for each in many.get_metrics()}
    tokens = sum(len(each) for request in samples(outputs) for each in request)
    assert metrics["vllm:generation_tokens"].value == tokens
    assert_right_on_every_replica(many, model)


def test_prompts_with_a_common_prefix_go_to_one_replica(checkpoint, runs_on):
    llm = tiny_llm(checkpoint("qwen2")[0], data_parallel_size=4, max_num_batched_tokens=128)
    groups = [random_prompts([2, 3, 4], seed=n, shared=64) for n in range(4)]
    run(llm, [*itertools.chain(*zip(*groups, strict=True))], greedy(2))
    devices = [set().union(*(runs_on[tuple(each)] for each in group)) for group in groups]
    assert sorted(map(sorted, devices)) == [[0], [1], [2], [3]]
    for group in groups:  # So does a later turn, which comes alone.
        assert run(llm, [*group[0], 7, 8], greedy(1))[0].num_cached_tokens >= 64


def test_an_idle_replica_takes_waiting_work(engines, runs_on):
    llm = engines[0]
    llm.reset_prefix_cache()
    prompts = random_prompts([4] * 32, seed=2)
    # In order of arrival they are dealt in turn, so the first replica gets all the long ones.
    for number, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(number), prompt, greedy(1 if number % 4 else 100))
    drain(llm.llm_engine)
    assert len(set().union(*(runs_on[tuple(each)] for each in prompts[::4]))) > 1
    assert_idle(llm)


@pytest.mark.parametrize("seed", [0, *(support.slow_case(n) for n in range(1, 6))])
def test_aborts_at_random_leave_the_others_as_they_were(engines, seed):
    (llm, one, _), rng = engines, random.Random(seed)
    assert_aborts_change_nothing(llm, one, rng)


def assert_aborts_change_nothing(llm, one, rng):
    engine, prompts = llm.llm_engine, PROMPTS * 3
    params = [SamplingParams(n=2, seed=n % 12, max_tokens=30) for n in range(len(prompts))]
    params = [greedy(30) if n % 3 == 0 else each for n, each in enumerate(params)]
    expected, outputs, aborted = samples(run(one, prompts, params)), [], set()
    for number, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        engine.add_request(str(number), prompt, own, priority=rng.randrange(2))
        for _ in range(rng.randrange(4)):
            outputs += engine.step()
        if rng.random() < 0.4:
            aborted.add(name := str(rng.randrange(number + 1)))
            engine.abort_request(name)
    final = {o.request_id: o for o in outputs + drain(engine) if o.finished}
    for name in {*map(str, range(len(prompts)))} - aborted:
        assert samples([final[name]]) == [expected[int(name)]]
    assert_idle(llm)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_the_finished_outputs_and_the_engine(engines, monkeypatch, presses):
    (llm, one, model), sample, calls = engines, ModelRunner.sample_tokens, itertools.count()

    def pressing(*args):
        for _ in range(presses * (next(calls) == 30)):
            os.kill(os.getpid(), signal.SIGINT)
        return sample(*args)

    params = [greedy(1 if n % 2 else 60, min_tokens=1) for n in range(len(PROMPTS))]
    expected = samples(run(one, PROMPTS, params))
    monkeypatch.setattr(ModelRunner, "runs_bursts_of", lambda *_: False)
    monkeypatch.setattr(ModelRunner, "sample_tokens", pressing)
    with pytest.raises(KeyboardInterrupt):
        run(llm, PROMPTS, params)
    kept = llm.partial_outputs
    assert kept and samples(kept.values()) == [expected[n] for n in kept]
    assert_right_on_every_replica(llm, model)


@slow
def test_a_failing_request_and_a_failing_step_leave_the_others(engines, monkeypatch):
    (llm, one, _), execute = engines, ModelRunner.execute_model
    spoilt = greedy(9, logits_processors=[lambda history, logits: logits * np.nan])
    expected = samples(run(one, PROMPTS, greedy(30)))
    failed, *others = run(llm, [[1, 2, 3], *PROMPTS], [spoilt, *[greedy(30)] * len(PROMPTS)])
    assert failed.outputs[0].finish_reason == "error" and samples(others) == expected

    def failing(runner, scheduled):
        if any(len(seq.prompt) == 77 for seq in scheduled.new_sequences):
            raise ZeroDivisionError
        return execute(runner, scheduled)

    monkeypatch.setattr(ModelRunner, "execute_model", failing)
    llm.enqueue(PROMPTS, greedy(30))
    with pytest.raises(ZeroDivisionError):
        run(llm, random_prompts([77]), greedy(9))
    assert samples(llm.wait_for_completion(use_tqdm=False)) == expected
    assert_idle(llm)


@pytest.mark.parametrize("shards", [1, 2])
@slow
def test_weights_are_read_once_and_programs_are_traced_once(checkpoint, monkeypatch, shards):
    (folder, model), counts = checkpoint("qwen2"), {}

    def counted(owner, name):
        function = getattr(owner, name)

        def counting(*args, **kwargs):
            counts[name] = counts.get(name, 0) + 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    counted(Checkpoint, "reader"), counted(functions, "compute_logits")
    found = []
    for replicas in 1, 4 // shards:
        counts.clear()
        llm = tiny_llm(folder, data_parallel_size=replicas, tensor_parallel_size=shards)
        llm.warmup(use_tqdm=False)
        support.finish_precompiling()
        found.append({**counts})
    assert found[0] == found[1] and len(found[0]) == 2
    assert_right_on_every_replica(llm, model)
    held = [runner.store.arrays[0].devices() for runner in llm._core.runners]
    assert len(set().union(*held)) == 4


@slow
def test_adapters_reach_every_replica(engines, tmp_path):
    llm, _, base = engines
    model = random_adapter(base, tmp_path)
    assert_right_on_every_replica(llm, model, lora_request=LoRARequest("a", 1, tmp_path))


def changed(model):
    import torch

    torch.manual_seed(5)
    return support.perturb(copy.deepcopy(model))


@pytest.mark.parametrize("shards", [1, support.slow_case(2)])
def test_updates_and_sleep_reach_every_replica(checkpoint, shards):
    folder, base = checkpoint("qwen2")
    llm, new = tiny_llm(folder, data_parallel_size=2, tensor_parallel_size=shards), changed(base)
    llm.enqueue(PROMPTS, greedy(1, logprobs=3))
    llm.update_weights(new.state_dict())
    for output in llm.wait_for_completion(use_tqdm=False):
        assert_scores(new, output)
    for level in 1, 2:
        llm.sleep(level)
        assert not any(a is not None for runner in llm._core.runners for a in runner.store.arrays)
        llm.wake_up()
        if level == 2:
            llm.update_weights(base.state_dict())
        assert_right_on_every_replica(llm, new if level == 1 else base)
    # A trainer's step donates the first replica's arrays.
    llm.update_weights(jax.jit(lambda m: jax.tree.map(abs, m), donate_argnums=0)(llm.model))
    first, second = (dict(runner.store.tensors()) for runner in llm._core.runners)
    for name, tensor in base.state_dict().items():
        if name in first:
            np.testing.assert_array_equal([first[name], second[name]], [tensor.abs()] * 2)


@pytest.mark.parametrize(("owner", "name"), [(WeightCopy, "_copied"), (loading, "stacked")])
@slow
def test_an_update_that_is_cut_short_never_leaves_different_weights(
    checkpoint, monkeypatch, owner, name
):
    folder, base = checkpoint("qwen2")
    llm, new, calls = tiny_llm(folder, data_parallel_size=4), changed(base), itertools.count()
    function = getattr(owner, name)

    def interrupted(*args):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return function(*args)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(new.state_dict())
    if owner is loading:  # The first replica's own weights are mixed, so nothing may run.
        with pytest.raises(RuntimeError, match="cut short"):
            run(llm, PROMPTS, greedy(1))
        llm.update_weights(new.state_dict())
    assert_right_on_every_replica(llm, new)


@slow
def test_streams_beams_and_embeddings(engines):
    llm, one, _ = engines
    streamed = sorted(llm.stream(iter(PROMPTS * 5), greedy(4)), key=lambda o: o.prompt_index)
    finished = [each for each in streamed if each.finished]
    assert samples(finished) == samples(run(one, PROMPTS * 5, greedy(4)))
    prompts, params = [{"prompt_token_ids": p} for p in PROMPTS], BeamSearchParams(3, 5)
    beams = [
        [[beam.tokens for beam in o.sequences] for o in each.beam_search(prompts, params)]
        for each in (llm, one)
    ]
    assert beams[0] == beams[1]
    found, expected = (each.embed(PROMPTS, use_tqdm=False).embeddings for each in (llm, one))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_stream_of_several_samples_begins_with_the_prompts_logprobs(engines):
    params = SamplingParams(n=4, max_tokens=5, prompt_logprobs=0)
    outputs = list(engines[0].stream(random_prompts([70], seed=9), params))
    assert {len(each.prompt_logprobs) for each in outputs} == {70}


@slow
def test_async_requests(checkpoint, engines):
    options = {"dtype": "float32", "skip_tokenizer_init": True, **support.TIGHT}
    args = EngineArgs(checkpoint("qwen2")[0], data_parallel_size=4, **options)

    async def main(engine):
        async def last(number):
            return [o async for o in engine.generate(PROMPTS[number], greedy(20), str(number))][-1]

        return await asyncio.gather(*map(last, range(len(PROMPTS))))

    found = asyncio.run(main(engine := AsyncLLM.from_engine_args(args)))
    engine.shutdown()
    assert samples(found) == samples(run(engines[1], PROMPTS, greedy(20)))


@slow
def test_the_server(tmp_path, monkeypatch, runs_on):
    from jaxllm.server import serve

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    llm = build("qwen3", tmp_path, data_parallel_size=4, served_model_name="m")
    prompts = [f"{n} apples" for n in range(12)]
    expected = [each.outputs[0].text for each in run(llm, prompts, greedy(20))]
    runs_on.clear()
    with serve(llm, port=0, api_key="none") as server:
        options = {"model": "m", "prompt": prompts, "temperature": 0, "max_tokens": 20}
        found = client_of(server).completions.create(**options).choices
    assert [each.text for each in found] == expected
    assert set().union(*runs_on.values()) == {0, 1, 2, 3}


@slow
def test_a_batch_file(checkpoint, engines, tmp_path):
    lines = [{"prompt_token_ids": each, "temperature": 0, "max_tokens": 9} for each in PROMPTS * 9]
    (source := tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    flags = ["-dp", "4", "--skip-tokenizer-init", "--dtype", "float32", "--max-num-seqs", "2"]
    cli.main(["batch", checkpoint("qwen2")[0], str(source), str(tmp_path / "out.jsonl"), *flags])
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    found = [[sample["token_ids"] for sample in each["outputs"]] for each in results]
    assert found == samples(run(engines[1], PROMPTS * 9, greedy(9)))


@slow
def test_a_draft_model_on_fewer_devices_than_its_replica(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)
    folder, model = checkpoint("qwen3")

    def build(target, drafter):
        config = {"model": folder, "num_speculative_tokens": 3}
        options = speculating(config | {"draft_tensor_parallel_size": drafter})
        return tiny_llm(folder, data_parallel_size=2, tensor_parallel_size=target, **options)

    build(1, 2)
    assert "draft_tensor_parallel_size must be at most" in caplog.text
    llm = build(2, 1)
    proposers = [loop.speculator.proposer for loop in llm._core.replicas.loops]
    assert [each.runner.placement.devices for each in proposers] == [*zip(jax.devices()[::2])]
    for proposer in proposers:
        proposer.draft_cost = proposer.pass_cost = proposer.token_cost = 0
    assert_right_on_every_replica(llm, model)
    assert counters(llm)[0]


@slow
@pytest.mark.parametrize("kind", ["ngram", "model", "eagle3"])
def test_drafts(checkpoint, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)
    model = support.random_checkpoint("qwen3", tmp_path, num_hidden_layers=7)
    config = {"method": "ngram", "prompt_lookup_min": 1}
    if kind != "ngram":
        head = Eagle3(model, tmp_path / "head").folder if kind == "eagle3" else str(tmp_path)
        config = {"model": head}
    options = speculating({"num_speculative_tokens": 3, **config})
    llm = tiny_llm(str(tmp_path), data_parallel_size=2, **options)
    for proposer in (loop.speculator.proposer for loop in llm._core.replicas.loops):
        proposer.draft_cost = proposer.pass_cost = proposer.token_cost = 0
    assert_aborts_change_nothing(llm, tiny_llm(str(tmp_path)), random.Random(0))
    assert counters(llm)[0]
    for steps in range(4, 12):  # Some of these sleeps come while a step checks drafts.
        for number, prompt in enumerate(PROMPTS[:4]):
            llm.llm_engine.add_request(str(number), prompt * 2, greedy(9))
        outputs = [output for _ in range(steps) for output in llm.llm_engine.step()]
        llm.sleep()
        llm.wake_up()
        for output in outputs + drain(llm.llm_engine):
            assert bool(output.error) == (output.outputs[0].finish_reason == "abort")
    assert_right_on_every_replica(llm, model)


@slow
def test_pictures(tmp_path):
    own = Family.save("qwen3_vl", tmp_path)
    llm = own.llm(data_parallel_size=2)
    for _ in range(2):
        own.check(mixed(own), run(llm, mixed(own), scoring()))
        assert all(each.store for each in llm._core.encoders)
        llm.sleep()
        llm.wake_up()
    support.perturb(own.model)
    llm.update_weights(own.model.state_dict())
    own.check(mixed(own), run(llm, mixed(own), scoring()))


@slow
def test_recurrent_layers_and_routed_experts(checkpoint):
    folder, model = checkpoint("qwen3_5_moe")
    llm = tiny_llm(folder, data_parallel_size=3, enable_return_routed_experts=True)
    for output in run(llm, PROMPTS, greedy(8, logprobs=3)):
        assert_scores(model, output)
        assert_routed(model, output)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"data_parallel_size": 5}, "at most 4"),
        ({"data_parallel_size": 3, "tensor_parallel_size": 2}, "at most 2"),
        ({"data_parallel_size": 2, "mesh": jax.make_mesh((2,), ("model",))}, "1 with a mesh"),
    ],
)
def test_too_many_replicas_are_refused(checkpoint, options, problem):
    with pytest.raises(ValueError, match=f"data_parallel_size must be {problem}"):
        tiny_llm(checkpoint("qwen2")[0], **options)


def test_idle_cards_are_named(engines):
    placement = engines[1]._core.model_runner.placement
    assert "1 of 4 cards. data_parallel_size=4" in choice.idle_cards_notice(placement, 1)
    assert choice.idle_cards_notice(placement, 4) is None
