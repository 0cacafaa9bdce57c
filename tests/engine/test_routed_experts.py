"""`enable_return_routed_experts`, against the choices of transformers' routers."""

import base64
import io

import numpy as np
import pytest

from jaxllm import SamplingParams, SteeringVector
from jaxllm.engine.requests.routed_experts import RoutingLog
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from jaxllm.server import inference, serve
from tests import support
from tests.engine.bursts import compiled_bursts, without_drafts
from tests.models.routers import assert_routed
from tests.server.support import TEXT, fetch
from tests.speculation.support import Oracle, counters, plainly, proposing, speculating
from tests.support import drain, greedy, random_prompts, run, slow_case, tiny_llm

ON = {"enable_return_routed_experts": True}
PROMPTS = random_prompts([1, 30, 7, 45, 12], shared=39)


@pytest.fixture(scope="module")
def _engine(checkpoint):
    folder, model = checkpoint("glm4_moe")
    with tiny_llm(folder, num_gpu_blocks_override=9, **speculating(**ON)) as llm:
        yield llm, model


@pytest.fixture
def engine(_engine):
    _engine[0].reset_prefix_cache()
    return _engine


def mixed_batch(llm):
    """It has a twin, several samples, late starts, a request that only reads, and a next turn."""
    params = [
        greedy(40),
        SamplingParams(n=3, max_tokens=25, seed=1),
        greedy(30, routed_experts_prompt_start=41),
        greedy(0, prompt_logprobs=0),
        greedy(35, routed_experts_prompt_start=51),
        greedy(40),
    ]
    outputs = run(llm, [*PROMPTS, PROMPTS[0]], params)
    turn = PROMPTS[4] + outputs[4].outputs[0].token_ids + [5, 6]
    outputs += run(llm, [turn, [*turn[:45], 1, 2]], greedy(3))
    return outputs, [0, 0, 41, 0, 51, 0, 0, 0]


def test_a_mixed_batch_that_is_chunked_preempted_and_cached(engine):
    llm, model = engine
    with proposing(llm, None):
        outputs, starts = mixed_batch(llm)
    assert llm._core.scheduler.preemptions and outputs[-2].num_cached_tokens >= 32
    assert outputs[-1].num_cached_tokens == 45  # Its last page is a copy.
    assert outputs[0].outputs[0].routed_experts.dtype == np.uint8
    for output, start in zip(outputs, starts, strict=True):
        assert_routed(model, output, start)


def test_drafts_that_are_right_in_part(engine):
    (llm, model), params = engine, greedy(25)
    expected, before = plainly(llm, PROMPTS[:3], params), counters(llm)
    with proposing(llm, Oracle(expected, 0.6)):
        outputs = run(llm, PROMPTS[:3], params)
    _, drafted, accepted, *_ = counters(llm) - before
    assert 0 < accepted < drafted
    for output in outputs:
        assert_routed(model, output)


def test_a_stream_gives_them_with_its_last_output_and_an_abort_gives_what_ran(engine):
    steps, model = engine[0].llm_engine, engine[1]
    steps.add_request("a", {"prompt_token_ids": PROMPTS[1]}, greedy(4))
    *early, last = drain(steps)
    assert early and all(each.outputs[0].routed_experts is None for each in early)
    assert_routed(model, last)
    for name, prompt in ("begun", PROMPTS[1]), ("waiting", random_prompts([100], seed=3)[0]):
        params = greedy(20, output_kind=RequestOutputKind.FINAL_ONLY)
        steps.add_request(name, {"prompt_token_ids": prompt}, params)
    for _ in range(4):
        steps.step()
    steps.abort_request(["begun", "waiting"], report=True)
    found = {output.request_id: output for output in drain(steps)}
    assert_routed(model, found["begun"])
    assert found["waiting"].outputs[0].routed_experts is None


def test_a_step_that_fails_loses_none(engine, monkeypatch):
    (llm, model), record, calls = engine, RoutingLog.record, iter(range(1000))

    def failing(log, found):
        if next(calls) == 6:
            raise KeyboardInterrupt
        record(log, found)

    monkeypatch.setattr(RoutingLog, "record", failing)
    for n, prompt in enumerate(PROMPTS[:3]):
        params = greedy(9, output_kind=RequestOutputKind.FINAL_ONLY)
        llm.llm_engine.add_request(str(n), {"prompt_token_ids": prompt}, params)
    with pytest.raises(KeyboardInterrupt):
        drain(llm.llm_engine)
    outputs = drain(llm.llm_engine)
    assert len(outputs) == 3
    for output in outputs:
        assert_routed(model, output)


@pytest.mark.slow
@support.needs_compiler
def test_bursts(engine, monkeypatch):
    (llm, model), burst, ran = engine, ModelRunner._burst, []
    monkeypatch.setattr(ModelRunner, "_burst", lambda *args: ran.append(1) or burst(*args))
    params = [greedy(n, logprobs=2, ignore_eos=True) for n in (30, 13, 21)]
    with without_drafts(), compiled_bursts():
        outputs = run(llm, random_prompts([3, 9, 5]), params)
    assert ran
    for output in outputs:
        assert_routed(model, output)


@pytest.mark.slow
def test_beside_a_site_that_is_read_and_steered(engine):
    llm, model = engine
    steering = [SteeringVector((1, "mlp"), np.zeros(96, np.float32))]
    params = [greedy(4, hidden_states=[(2, "mlp")], steering_vectors=steering), greedy(6)]
    params.append(greedy(0, prompt_hidden_states=[1]))  # Its later layers need not run.
    *outputs, shallow = run(llm, PROMPTS[:3], params)
    assert shallow.outputs[0].routed_experts is None
    for output in outputs:
        assert_routed(model, output)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow_case("mixtral", {}),  # Every layer has a window.
        slow_case("gpt_oss", {"num_gpu_blocks_override": 12}),
        slow_case("gemma4-moe", {"enable_prefix_caching": False}),
        slow_case("qwen3_5_moe", {}),
        slow_case("nemotron_h-moe", {}),
        slow_case("deepseek_v3", {}),
        slow_case("olmoe", {"attention_backend": "xla", "max_num_batched_tokens": 512}),
        slow_case("qwen3_moe", {"batch_invariant": True, "async_scheduling": False}),
    ],
)
def test_other_families_and_settings(checkpoint, name, options):
    folder, model = checkpoint(name)
    with tiny_llm(folder, **ON, **options) as llm:
        for output, start in zip(*mixed_batch(llm), strict=True):
            assert_routed(model, output, start)


@pytest.mark.slow
def test_more_than_256_experts_and_a_model_that_drafts(tmp_path, checkpoint):
    model = support.random_checkpoint("olmoe", tmp_path, num_experts=300, intermediate_size=3)
    drafts = {"model": checkpoint("qwen2")[0], "num_speculative_tokens": 2}
    with tiny_llm(tmp_path, **speculating(drafts, **ON)) as llm:
        [output] = run(llm, PROMPTS[1], greedy(8))
    assert output.outputs[0].routed_experts.max() > 255
    assert_routed(model, output)


@pytest.mark.slow
def test_text_that_a_constraint_forces(tmp_path):
    model = support.random_checkpoint("olmoe", tmp_path, vocab_size=50257, pad_token_id=None)
    forms = {"choice": ["a long and fixed answer, to its end"]}, {"regex": r"[ab]{3}-7=[cd]!7"}
    params = [greedy(20, structured_outputs=StructuredOutputsParams(**each)) for each in forms]
    with tiny_llm(tmp_path, tokenizer=support.GPT2, skip_tokenizer_init=False, **ON) as llm:
        for output in run(llm, PROMPTS[:2], params):
            assert output.outputs[0].finish_reason == "stop"
            assert_routed(model, output)


def test_the_server_sends_an_npy_file_in_base64_up_to_a_limit(engine, monkeypatch):
    llm, prompt = engine[0], PROMPTS[0]
    with serve(llm, port=0) as server:
        for tokens in 2, 0:
            [output] = run(llm, prompt, greedy(tokens, prompt_logprobs=0))
            assert_routed(engine[1], output)
            body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "echo": not tokens}
            [choice] = fetch(server.url, TEXT, body | {"ignore_eos": True})[1]["choices"]
            found = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            np.testing.assert_array_equal(found, output.outputs[0].routed_experts, strict=True)
        monkeypatch.setattr(inference, "SERVER_ROUTED_EXPERTS", 2 * len(prompt) * found[0].size)
        body = {"prompt": prompt, "max_tokens": 1, "n": 3}
        status, refusal = fetch(server.url, TEXT, body)
        assert (status, refusal["error"]["param"]) == (400, "routed_experts_prompt_start")
        for smaller in {"n": 2}, {"routed_experts_prompt_start": 20}:
            assert fetch(server.url, TEXT, body | smaller)[0] == 200


def test_what_is_refused(engine, paired, checkpoint):
    with pytest.raises(ValueError, match="must be at most the prompt's length, 40"):
        run(engine[0], PROMPTS[0], greedy(1, routed_experts_prompt_start=41))
    with pytest.raises(ValueError, match="enable_return_routed_experts=True"):
        run(paired[0], PROMPTS[0], greedy(1, routed_experts_prompt_start=1))
    assert run(paired[0], PROMPTS[0], greedy(1))[0].outputs[0].routed_experts is None
    with pytest.raises(ValueError, match=r"enable_return_routed_experts.*has no experts"):
        tiny_llm(checkpoint("qwen2")[0], **ON)
