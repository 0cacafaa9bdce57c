"""`AsyncLLM` gives what `LLM` gives, to concurrent, slow and cancelled callers."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxllm import AsyncEngineArgs, AsyncLLM, PoolingParams, SamplingParams
from jaxllm.sampling_params import RequestOutputKind
from tests.support import assert_idle, greedy, random_prompts, run, token_ids

DELTA = RequestOutputKind.DELTA


@pytest.fixture
def pair(dummy):
    llm = dummy(disable_log_stats=False)
    engine = AsyncLLM(llm)
    yield llm, engine
    engine.shutdown()
    assert_idle(llm)


async def last(outputs):
    return [output async for output in outputs][-1]


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


def test_concurrent_callers_in_several_loops_share_steps_and_get_their_own_tokens(pair):
    llm, engine = pair
    prompts = random_prompts(range(1, 9))

    async def main():
        await engine.pause_generation()  # So that all of them arrive before the first step.
        calls = (last(engine.generate(p, greedy(20), f"r{n}")) for n, p in enumerate(prompts))
        tasks = asyncio.gather(*calls)
        await until(lambda: len(llm._core.requests) == 8)
        await engine.resume_generation()
        return await tasks, await engine.get_metrics()

    outputs, metrics = asyncio.run(main())
    [steps] = (m.count for m in metrics if m.name == "vllm:iteration_tokens_total")
    assert steps < 30 and token_ids(outputs) == token_ids(run(llm, prompts, greedy(20)))
    assert token_ids(asyncio.run(main())[0]) == token_ids(outputs)


@pytest.mark.parametrize("flat", [False, True])
def test_a_slow_reader_holds_back_nobody_and_finds_one_joined_output(pair, flat):
    llm, engine = pair
    options = {"n": 2, "seed": 1, "max_tokens": 40, "logprobs": 1, "prompt_logprobs": 0}
    options |= {"hidden_states": [-1], "flat_logprobs": flat, "ignore_eos": True}

    async def main():
        await engine.pause_generation()
        slow = engine.generate([5, 6], SamplingParams(output_kind=DELTA, **options), "slow")
        first = asyncio.ensure_future(anext(slow))
        await engine.resume_generation()
        first = await first
        await last(engine.generate([7], greedy(60, ignore_eos=True), "other"))
        return [first] + [output async for output in slow]

    outputs, [whole] = asyncio.run(main()), run(llm, [[5, 6]], SamplingParams(**options))
    assert len(outputs) <= 2 and outputs[-1].finished and len(outputs[0].prompt_logprobs) == 2
    for sample in whole.outputs:
        pieces = [s for output in outputs for s in output.outputs if s.index == sample.index]
        assert [token for s in pieces for token in s.token_ids] == sample.token_ids
        assert [[*p] for s in pieces for p in s.logprobs] == [[*p] for p in sample.logprobs]
        states = np.concatenate([s.hidden_states[-1] for s in pieces])
        np.testing.assert_allclose(states, sample.hidden_states[-1], atol=1e-4)
        assert pieces[-1].finish_reason == "length"


def test_cancelling_closing_and_aborting_each_free_the_request(pair):
    llm, engine = pair
    long = greedy(250, ignore_eos=True)

    async def main():
        await engine.pause_generation()
        tasks = [asyncio.ensure_future(last(engine.generate([1], long, name))) for name in "abc"]
        await until(lambda: len(llm._core.requests) == 3)
        with pytest.raises(ValueError, match="'a' is in use"):
            await last(engine.generate([1], long, "a"))
        tasks[1].cancel()
        await engine.abort("c")
        assert (await tasks[2]).outputs[0].finish_reason == "abort"
        await until(lambda: llm._core.requests.keys() == {"a"})
        await engine.resume_generation()
        assert len((await tasks[0]).outputs[0].token_ids) == 250
        async with contextlib.aclosing(engine.generate([1], long, "b")) as outputs:
            await anext(outputs)
            await engine.pause_generation(mode="keep")
        await until(lambda: not llm._core.requests)

    asyncio.run(main())


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_sleep_in_each_mode(pair, mode):
    llm, engine = pair
    params = greedy(200, ignore_eos=True)

    async def main():
        await engine.pause_generation()
        task = asyncio.ensure_future(last(engine.generate([3], params, "a")))
        await until(lambda: llm._core.requests)
        await asyncio.gather(engine.resume_generation(), engine.sleep(1, mode))
        assert await engine.is_sleeping() and bool(llm._core.requests) == (mode == "keep")
        assert await engine.wake_up()
        return (await task).outputs[0]

    sample, [wanted] = asyncio.run(main()), token_ids(run(llm, [[3]], params))
    assert sample.finish_reason == ("abort" if mode == "abort" else "length")
    assert sample.token_ids == wanted[: len(sample.token_ids)]


def test_sleep_tells_another_threads_call_that_it_was_aborted(tiny, caplog, monkeypatch):
    monkeypatch.setattr(tiny._core, "step", lambda: None)  # So the requests never end.
    with ThreadPoolExecutor(1) as other:
        outputs = other.submit(run, tiny, [[3], [4]], SamplingParams(n=2))
        asyncio.run(until(lambda: tiny._core.requests))
        tiny.sleep(0)
        tiny.wake_up()
    assert all("went to sleep" in output.error for output in outputs.result())
    [warning] = caplog.messages
    assert "4 were aborted" in warning


def test_a_request_can_be_aborted_while_it_is_prepared_and_others_go_on(pair, monkeypatch):
    llm, engine = pair
    prepare, release = llm._core.input_processor.prepare, threading.Event()

    def slowly(raw_requests, *args):
        assert raw_requests[0].request_id != "slow" or release.wait(120)
        return prepare(raw_requests, *args)

    async def main():
        slow = asyncio.ensure_future(last(engine.generate([3], greedy(250), "slow")))
        assert (await last(engine.generate([3], greedy(3), "quick"))).finished
        await engine._pump.call(llm.sleep, 0)
        aborting = asyncio.ensure_future(engine.abort("slow"))
        await asyncio.sleep(0)
        release.set()
        await aborting
        await engine.wake_up()
        return (await slow).outputs[0].finish_reason

    monkeypatch.setattr(llm._core.input_processor, "prepare", slowly)
    assert asyncio.run(main()) == "abort"


def test_the_members_that_vllms_servers_use(llm):
    engine = AsyncLLM(llm)
    assert engine.tokenizer.encode("Hello") == [15496]
    assert (engine.is_running, engine.errored, engine.is_stopped) == (True, False, False)
    assert asyncio.run(last(engine.generate([3], greedy(1), "a", data_parallel_rank=None))).finished
    with pytest.raises(ValueError, match="data_parallel_rank=1"):
        engine.generate([3], greedy(1), "a", data_parallel_rank=1)
    engine.shutdown(timeout=5)
    assert (engine.is_running, engine.errored, engine.is_stopped) == (False, True, True)


def test_a_straggler_can_be_aborted_while_a_pause_waits_for_it(pair, monkeypatch):
    llm, engine = pair
    monkeypatch.setattr(llm._core, "step", lambda: None)  # So the request never ends by itself.

    async def main():
        task = asyncio.ensure_future(last(engine.generate([3], greedy(9), "a")))
        await until(lambda: llm._core.requests)
        await asyncio.gather(engine.pause_generation(mode="wait"), engine.abort("a"))
        assert await engine.is_paused() and await engine.wake_up()
        return (await task).outputs[0].finish_reason

    assert asyncio.run(main()) == "abort"


def test_a_failed_step_fails_its_requests_and_spares_later_ones(pair, monkeypatch):
    llm, engine = pair

    async def main():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(llm._core.model_runner, "sample_tokens", lambda *_: 1 / 0)
            await last(engine.generate([3], greedy(5), "a"))
        with pytest.raises(ValueError, match="outside the vocabulary"):
            await last(engine.generate([10**6], greedy(5), "a"))
        return await last(engine.generate([3], greedy(5), "a"))

    assert token_ids([asyncio.run(main())]) == token_ids(run(llm, [[3]], greedy(5)))


def test_the_loop_goes_on_while_another_thread_holds_the_engine(pair):
    llm, engine = pair
    holding, release = threading.Event(), threading.Event()
    hold = threading.Thread(
        target=llm._core.lock.run, args=[lambda: holding.set() or release.wait()]
    )

    async def main():
        hold.start(), holding.wait()
        task = asyncio.ensure_future(last(engine.generate([3], greedy(2), "a")))
        await asyncio.sleep(0.05)
        assert not task.done()
        release.set()
        return await task

    assert asyncio.run(main()).finished


def test_it_loads_pools_and_shuts_down(dummy_folder, dummy):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256}
    options = {"dtype": "float32", "load_format": "dummy", "skip_tokenizer_init": True, **sizes}
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(dummy_folder, **options), start_engine_loop=True
    )

    async def main():
        pooled = await last(engine.encode([4, 5], PoolingParams(task="embed"), "e"))
        await engine.pause_generation()
        task = asyncio.ensure_future(last(engine.generate([3], greedy(2), "a")))
        await until(lambda: engine._engine._core.requests)
        engine.shutdown()
        for call in task, engine.check_health():
            with pytest.raises(RuntimeError, match="closed"):
                await call
        return pooled.outputs.data

    [wanted] = dummy().embed([[4, 5]], use_tqdm=False)
    np.testing.assert_allclose(asyncio.run(main()), wanted.outputs.embedding, atol=1e-6)


def test_chat_equals_the_offline_one(smol):
    messages = [{"role": "user", "content": "Name a river."}]
    tools = [{"name": "say", "parameters": {"properties": {"n": {"enum": [2]}}, "required": ["n"]}}]
    options = {"tools": tools, "tool_choice": "say"}
    output = asyncio.run(AsyncLLM(smol).chat(messages, greedy(40), **options))
    assert output.outputs == smol.chat(messages, greedy(40), False, **options)[0].outputs
    assert output.outputs[0].tool_calls[0]["function"] == {"name": "say", "arguments": {"n": 2}}
