"""Sends random requests, aborts and Ctrl-Cs through a small model with a tight KV cache.

    python -m benchmarks.soak --requests 20000

It checks that every request is accounted for, that the device stays within the memory plan, and
that a sample of the outputs equals those of the same requests run alone, bit for bit. It prints how
the host's memory changed.
"""

import argparse
import collections
import dataclasses
import gc
import logging
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

import jax

from benchmarks.lora import random_adapter
from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams

TOKENIZER, _VOCAB, _EOS = "openai-community/gpt2", 50257, 50256
_CONSTRAINTS = (
    StructuredOutputsParams(choice=["yes", "no", "it depends"]),
    StructuredOutputsParams(regex=r"[0-9]{1,6}-[a-f]+"),
    StructuredOutputsParams(json={"type": "array", "items": {"type": "boolean"}}),
)
_WAITING = 48  # This many requests are kept in the engine.


def device_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def host_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Watch:
    """Tracks the peak bytes of live device arrays, measured as each part of a step returns.

    `others` is the bytes of the arrays that do not belong to this engine.
    """

    def __init__(self, llm: LLM, others: int) -> None:
        runner, self._others, self.peak = llm._core.model_runner, others, 0
        names = "_forward", "_draw", "_report", "sample_tokens"
        self._places: list[Any] = [(runner._reader, "read"), *((runner, name) for name in names)]

    def __enter__(self) -> Self:
        for owner, name in self._places:
            setattr(owner, name, self._watched(getattr(owner, name)))
        return self

    def __exit__(self, *exception: object) -> None:
        for owner, name in self._places:
            delattr(owner, name)

    def _watched(self, method: Any) -> Any:
        def call(*args: Any) -> Any:
            result = method(*args)
            self.peak = max(self.peak, device_bytes() - self._others)
            return result

        return call


class Keyboard(threading.Thread):
    """Sends real Ctrl-Cs at random times.

    They raise only while `armed` is set, so that they never interrupt the benchmark's own counting.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__(daemon=True)
        self._seconds, self._stopped, self.armed = seconds, threading.Event(), False
        self.stepped = threading.Event()  # Presses wait for a step, or nothing would compile.

    def __enter__(self) -> Self:
        self._usual = signal.signal(signal.SIGINT, self._pressed)
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self.join()
        signal.signal(signal.SIGINT, self._usual)

    def _pressed(self, *_: Any) -> None:
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def run(self) -> None:
        rng = random.Random(0)
        while not self._stopped.wait(rng.expovariate(1 / self._seconds)):
            if not self.stepped.is_set():
                continue
            self.stepped.clear()
            os.kill(os.getpid(), signal.SIGINT)
            if rng.random() < 0.3:  # The engine does not defer a second Ctrl-C.
                time.sleep(0.001)
                os.kill(os.getpid(), signal.SIGINT)


@dataclasses.dataclass
class Report:
    """Holds the counts of events and the memory measurements of one soak run."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    host: list[int] = dataclasses.field(default_factory=list)  # Bytes, at each tenth of the run.
    device_peak: int = 0
    device_allowed: int = 0


def request(number: int, adapters: list[Any]) -> tuple[list[int], SamplingParams, Any, int]:
    """Returns the random prompt, params, adapter and priority that this number seeds."""
    rng = random.Random(number)
    prefix = list(range(rng.choice([0, 0, 20, 50])))
    prompt = prefix + rng.choices(range(_VOCAB), k=rng.randint(1, 70))
    temperature = rng.choice([0, 0.7, 1.0])
    params = SamplingParams(
        n=rng.choice([1, 1, 1, 3]) if temperature else 1,
        temperature=temperature,
        top_k=rng.choice([0] * 30 + [40]),
        seed=number,
        max_tokens=rng.randint(1, 12) if rng.random() < 0.9 else rng.randint(1, 60),
        logprobs=rng.choice([None, None, 0, 5]),
        prompt_logprobs=rng.choice([None] * 19 + [1]),
        presence_penalty=rng.choice([0, 0, 0, 0.5]),
        structured_outputs=rng.choice(_CONSTRAINTS) if rng.random() < 0.15 else None,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    return prompt, params, rng.choice([None, None, *adapters]), rng.choice([0, 0, 0, 1, 2])


def essence(output: Any) -> int:
    """Returns a hash of the parts of an output that must not depend on the batch."""
    samples = [(s.token_ids, s.text, s.finish_reason, s.logprobs) for s in output.outputs]
    return hash(repr((samples, output.prompt_logprobs)))


def soak(requests: int, seconds_between_interrupts: float = 0.3, compared: int = 200) -> Report:
    """Runs the requests under aborts and interrupts, and checks `compared` against lone runs."""
    gc.collect()
    report, others, rng = Report(), device_bytes(), random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"vocab_size": _VOCAB, "eos_token_id": _EOS, "hidden_size": 32}
        llm = LLM(
            write_config("tiny", folder, num_hidden_layers=2, **shape),
            **{"tokenizer": TOKENIZER, "load_format": "dummy", "dtype": "float32"},
            **{"max_model_len": 192, "num_gpu_blocks_override": 28, "batch_invariant": True},
            **{"max_num_seqs": 8, "max_num_batched_tokens": 64},
            **{"enable_lora": True, "max_loras": 3},
        )
    engine, counts = llm.llm_engine, report.counts
    adapters = [random_adapter(llm, number) for number in range(1, 6)]

    def alone(number: int) -> int:
        prompt, params, adapter, _ = request(number, adapters)
        llm.reset_prefix_cache()
        return essence(llm.generate([prompt], params, lora_request=adapter, use_tqdm=False)[0])

    expected = {n: alone(n) for n in rng.sample(range(requests), min(compared, requests))}
    pending: set[str] = set()
    with Keyboard(seconds_between_interrupts) as keyboard, Watch(llm, others) as watch:
        while counts["sent"] < requests or pending:
            while counts["sent"] < requests and len(pending) < _WAITING:
                prompt, params, adapter, priority = request(number := counts["sent"], adapters)
                engine.add_request(str(number), prompt, params, None, adapter, priority=priority)
                pending.add(str(number))
                counts["sent"] += 1
                if not counts["sent"] % max(requests // 10, 1):
                    report.host.append(host_bytes())
            if rng.random() < 0.05:
                engine.abort_request(name := rng.choice(sorted(pending)))
                pending.remove(name)
                counts["aborted"] += 1
            try:
                keyboard.armed = True
                outputs = engine.step()
                keyboard.armed = False
            except KeyboardInterrupt:
                counts["interrupts"] += 1
                continue
            keyboard.stepped.set()
            for output in outputs:
                pending.remove(output.request_id)  # It raises for one that comes twice.
                counts["errors" if output.error else "finished"] += 1
                if (number := int(output.request_id)) in expected:
                    counts["same" if essence(output) == expected[number] else "different"] += 1
            if pending and not engine.has_unfinished_requests():
                counts["lost"] += len(pending)
                pending.clear()
    scheduler, plan = llm._core.scheduler, llm.memory_plan
    counts["preemptions"] = scheduler.preemptions
    counts["leaked pages"] = (
        scheduler.config.total_pages - scheduler.kv_cache_manager.allocator.available
    )
    report.device_peak, report.device_allowed = watch.peak, plan.total - plan.temporaries
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20000)
    logging.getLogger("jaxllm").setLevel(logging.ERROR)
    report = soak(parser.parse_args().requests)
    print(", ".join(f"{count} {name}" for name, count in report.counts.items()))
    sizes = (f"{size / 2**20:.1f}" for size in (report.device_peak, report.device_allowed))
    print("Device arrays, at most:", " of ".join(sizes), "MiB")
    print("Host, by tenths:", *(size // 2**20 for size in report.host), "MiB")
    faults = (report.counts[name] for name in ("lost", "errors", "different", "leaked pages"))
    raise SystemExit(any(faults) or report.device_peak > report.device_allowed)


if __name__ == "__main__":
    main()
