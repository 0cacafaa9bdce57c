"""Programs that threads compile from shapes are the very ones that the steps run."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from jaxllm import LLM, SamplingParams
from jaxllm._utils.task import Task
from jaxllm.engine import progress
from jaxllm.engine.startup import build
from jaxllm.models.loader import loading
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.compilation.precompiler import Precompiler
from tests import support
from tests.support import compilations, greedy, random_prompts, run, slow_case, token_ids

STEP = "_forward", "enter", "run_layer", "leave", "logits_of", "draw", "unnamed", "unknown"


@pytest.fixture
def as_on_a_card(monkeypatch):
    lowerings = Blueprint.lowerings
    monkeypatch.setattr(Blueprint, "lowerings", lambda *args, every: lowerings(*args, every=True))


def step_programs(compiled):
    return [each["fun_name"] for each in compiled if any(n in each["fun_name"] for n in STEP)]


@pytest.mark.parametrize(
    "options",
    [
        {"enable_lora": True},
        {"attention_backend": "xla", "max_num_seqs": 1, "max_num_batched_tokens": 8},
        slow_case({"batch_invariant": True, "attention_backend": "xla"}),
        slow_case({"quantization": "int8", "max_num_batched_tokens": 100}),
        pytest.param({"dtype": "auto", "max_num_seqs": 20}, marks=pytest.mark.gpu),
    ],
)
def test_the_steps_then_compile_nothing(dummy, as_on_a_card, options):
    with compilations() as ahead:
        llm = dummy(max_model_len=211, **options)
        support.finish_precompiling()
    assert step_programs(ahead) and not llm._core.model_runner.precompiler.remaining
    kinds = [{"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 9}]
    with compilations() as later:
        for kind in kinds:
            run(llm, random_prompts([3, 120, 40, 9, 9]), SamplingParams(max_tokens=5, **kind))
    assert not step_programs(later)


@support.needs_compiler
def test_a_checkpoint_whose_matrices_stay_in_16_bits_is_foreseen():
    llm = LLM(support.SMOL, dtype="float32", max_num_seqs=2, max_num_batched_tokens=4)
    with compilations() as later:
        run(llm, [[5, 6, 7]], greedy(2))
    assert not step_programs(later)


def test_a_step_that_meets_the_threads_compiles_no_program_twice(dummy, as_on_a_card):
    options = {"max_num_seqs": 3, "max_num_batched_tokens": 4, "attention_backend": "auto"}
    with dummy(max_model_len=171, **options):  # An engine that is dropped stops its threads.
        support.finish_precompiling()
    with compilations() as alone, dummy(max_model_len=187, **options):
        support.finish_precompiling()
    with compilations() as met, dummy(max_model_len=203, **options) as llm:
        run(llm, [[5]], greedy(2))
        support.finish_precompiling()
    assert sorted(step_programs(met)) == sorted(step_programs(alone))


def test_compiling_runs_beside_the_loading_and_shows_its_progress(dummy, monkeypatch, capsys):
    load = loading.random_weights

    def slowly(*arguments):
        support.finish_precompiling()
        time.sleep(0.5)  # With a warm cache, compiling alone may be over before the bar shows.
        return load(*arguments)

    monkeypatch.setattr(loading, "random_weights", slowly)
    monkeypatch.setattr(progress, "_SECONDS_UNSEEN", 0.01)
    assert not dummy(max_model_len=99)._core.model_runner.precompiler.remaining
    assert "Loading and compiling" in capsys.readouterr().err
    llm = dummy(max_model_len=99, use_tqdm_on_load=False)
    assert not capsys.readouterr().err
    monkeypatch.setattr(Precompiler, "remaining", 7)
    llm.generate([[5]], greedy(1))
    assert "compiling 7 more" in capsys.readouterr().err


def test_a_failure_ahead_of_time_changes_nothing(dummy, monkeypatch):
    prompts = random_prompts([3, 20])
    expected = token_ids(run(dummy(), prompts, greedy(4)))
    monkeypatch.setattr(Blueprint, "lowerings", lambda *_, every: [lambda: 1 / 0])
    assert token_ids(run(dummy(), prompts, greedy(4))) == expected


class Program:
    def __init__(self, name, log):
        self.compile = lambda: log.append(f"compile {name}")
        self.lower = lambda: log.append(f"lower {name}") or [self]


def test_programs_are_lowered_during_the_native_build_and_compiled_after_it(monkeypatch):
    monkeypatch.setattr("jaxllm.runner.compilation.precompiler._MOST_THREADS", 1)
    built, log, lowered = threading.Event(), [], threading.Event()
    lowerings = [Program("a", log).lower, Program("b", log).lower, lambda: lowered.set() or []]
    Precompiler(Task(built.wait)).start(lowerings)
    assert lowered.wait(60) and log == ["lower a", "lower b"]
    built.set()
    support.finish_precompiling()
    assert log[2:] == ["compile a", "compile b"]


def test_no_ctrl_c_leaves_a_thread_waiting_for_the_build():
    task = Task(lambda: None)
    for _ in range(30):  # A Future keeps its lock in about a third of these.
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGINT)).start()
            while not task.error():
                pass
    (waiter := threading.Thread(target=task.error, daemon=True)).start()
    waiter.join(60)
    assert not waiter.is_alive()


def test_a_start_that_fails_drops_its_queue(dummy, monkeypatch):
    log, release = [], threading.Event()
    lowerings = [lambda: release.wait() and [], Program("a", log).lower]
    monkeypatch.setattr("jaxllm.runner.compilation.precompiler._MOST_THREADS", 1)
    monkeypatch.setattr(Blueprint, "lowerings", lambda *_, every: lowerings)
    monkeypatch.setattr(build.loading, "random_weights", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dummy()
    release.set()
    support.finish_precompiling()
    assert not log


def test_python_exits_without_working_through_the_queue():
    program = (
        "import time; from jaxllm.runner.compilation.precompiler import Precompiler\n"
        "Precompiler().start([lambda: print('.') or time.sleep(1) or []] * 100)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert printed.stdout.count(b".") < 50
