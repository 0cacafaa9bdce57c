import gc
import threading

import jax
import pytest

from jaxllm import PoolingParams
from jaxllm.lora.request import LoRARequest
from tests.lora.support import assert_scores, random_adapter
from tests.support import COUNT, COUNT_TEXT, assert_idle, compilations, drain, greedy, run, tiny_llm

SCORED = greedy(6, logprobs=1)


def live_bytes():
    gc.collect()
    return sum({a.unsafe_buffer_pointer(): a.nbytes for a in jax.live_arrays()}.values())


def test_it_frees_the_memory_and_comes_back_without_compiling(checkpoint, tmp_path):
    (folder, base), empty = checkpoint("qwen2"), live_bytes()
    llm, model = (
        tiny_llm(folder, enable_lora=True, enable_sleep_mode=True),
        random_adapter(base, tmp_path),
    )
    params, options = (
        greedy(6, logprobs=1, presence_penalty=1),
        {"lora_request": LoRARequest("a", 1, tmp_path)},
    )
    run(llm, [1, 2], params, **options)
    awake = live_bytes() - empty
    with compilations() as compiled:
        for level in (1, 2):
            llm.sleep(level)
            assert llm.is_sleeping() and live_bytes() - empty < awake / 1000
            with pytest.raises(RuntimeError, match="wake_up"):
                run(llm, [1], SCORED)
            assert not llm.wake_up(["weights"])
            if level == 2:
                with pytest.raises(RuntimeError, match="update_weights"):
                    _ = llm.model
                for pair in base.named_parameters():
                    llm.update_weights([pair])
            assert llm.wake_up(["kv_cache"])
            assert_scores(model, run(llm, [1, 2], params, **options)[0])
    assert not compiled


def test_arrays_that_a_trainer_holds_are_neither_freed_nor_doubled(dummy):
    llm = dummy()
    model = llm.model
    llm.sleep(1)
    llm.wake_up()
    pairs = zip(jax.tree.leaves(model), jax.tree.leaves(llm.model), strict=True)
    assert all(ours is theirs for ours, theirs in pairs)


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
@pytest.mark.usefixtures("no_drafts")
def test_unfinished_requests(gpt2, level, mode):
    engine = gpt2.llm_engine
    gpt2.enqueue(COUNT, greedy(8))
    assert not [output for _ in range(3) for output in engine.step()]
    engine.add_request("pooled", COUNT, PoolingParams())
    gpt2.sleep(level, mode)
    assert bool(engine._core.requests) == (mode == "keep")
    if (level, mode) == (0, "keep"):
        assert engine.step() == []
    gpt2.wake_up()
    generated, pooled = sorted(drain(engine), key=lambda output: output.request_id)
    ending = (" four,", "abort") if mode == "abort" else (COUNT_TEXT, "length")
    assert (generated.outputs[0].text, generated.outputs[0].finish_reason) == ending
    assert bool(pooled.error) == (mode == "abort")
    assert_idle(gpt2)


def test_waiting_finishes_what_a_pause_held_and_level_2_forgets_a_partial_update(checkpoint):
    (folder, base), query = checkpoint("qwen2"), "model.layers.0.self_attn.q_proj.weight"
    llm, tensors = tiny_llm(folder), base.state_dict()
    llm.sleep(0)
    llm.enqueue([1], SCORED)
    llm.sleep(2, "wait")
    assert_scores(base, *llm.wait_for_completion())
    llm.update_weights({query: tensors.pop(query)})
    llm.sleep(2)
    llm.update_weights(tensors)
    llm.wake_up()
    with pytest.raises(RuntimeError, match=f"lacks 1 tensors, such as {query}"):
        run(llm, [1], SCORED)


def test_bad_arguments(dummy):
    llm = dummy()
    for name, call in {
        "level": lambda: llm.sleep(3),
        "mode": lambda: llm.sleep(1, "later"),
        "tags": lambda: llm.wake_up(["cache"]),
    }.items():
        with pytest.raises(ValueError, match=f"{name} must"):
            call()
    assert not llm.is_sleeping()


def test_another_threads_call_ends_when_a_sleep_aborts_it(dummy, monkeypatch):
    llm, stepped, outputs = dummy(), threading.Event(), []
    step, params = llm._core.loop.step, greedy(250, ignore_eos=True)
    monkeypatch.setattr(llm._core.loop, "step", lambda: (step(), stepped.set()))
    caller = threading.Thread(
        target=lambda: outputs.extend(run(llm, [[0]] * 500, params)), daemon=True
    )
    caller.start()
    stepped.wait()
    llm.sleep(level=0)
    caller.join(60)
    assert len(outputs) == 500 and outputs[-1].error and llm.is_sleeping()
