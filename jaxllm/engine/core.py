"""Builds an engine's parts, and guards every change to its requests and its loop."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxllm._utils.notices import Notices
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.images.intake import PictureIntake
from jaxllm.engine.input_processor import InputProcessor
from jaxllm.engine.lock import EngineLock, check_not_forked
from jaxllm.engine.loop import Loop
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.output_processor import OutputProcessor
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.replicas import OneReplica, Replicas
from jaxllm.engine.requests.base import OutputQueue, Request
from jaxllm.engine.requests.duplicates import Duplicates
from jaxllm.engine.requests.outcomes import Outcome
from jaxllm.engine.speculation.build import start_speculators
from jaxllm.engine.speculation.loop import SpeculativeLoop
from jaxllm.engine.startup import build, model_config
from jaxllm.engine.startup.drafter import describe_speculation
from jaxllm.engine.startup.generation_config import GenerationConfig
from jaxllm.engine.startup.tower import TowerSource
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.errors import VLLMValidationError
from jaxllm.models.loader.label_tokens import with_classifier
from jaxllm.models.names import VISION
from jaxllm.multimodal.inputs import UnreadablePicture
from jaxllm.runner.devices.choice import idle_cards_notice, outside_any_mesh
from jaxllm.runner.weights import CLOSED, Update, as_tensors_or_tree
from jaxllm.scheduler import job_order
from jaxllm.scheduler.scheduler import Scheduler


class EngineCore:
    """Owns the requests, the scheduler and the model runner. `LLM` and `LLMEngine` drive it.

    Whatever touches its state does so through `lock.run`. Python raises KeyboardInterrupt only
    where a function starts, a loop turns or C code returns, so statements with none of those
    between them happen together or not at all.
    """

    def __init__(self, args: EngineArgs) -> None:
        check_not_forked()
        self.args = dataclasses.replace(args)  # This checks fields that were assigned since.
        notices = Notices(self.args.use_tqdm_on_load, self.args.log_level)
        self.statistics = Statistics(self.args)
        kernels = build.prepare_kernels(self.args)
        args, name = model_config.pinned_with_name(self.args)
        source = model_config.model_source(args)
        source.require("config.json")  # A mistyped name gets its error and nothing else.
        notices.say(f"Loading {self.args.model}")
        config, model = model_config.describe_model(args)
        # `origin` names the checkpoint's own files, and follows them if a save replaces them.
        self.origin = args = model_config.with_saved_settings(args, config)
        if Path(args.model).is_dir():  # The working directory may change before it is read again.
            self.origin = dataclasses.replace(args, model=str(Path(args.model).absolute()))
        self.args = model_config.with_saved_settings(self.args, config)
        self.generation = GenerationConfig.read(args, source, config.hf_config)
        self.tokenizer = load_tokenizer(args, config)
        speculation = describe_speculation(args, config, model)
        self.output_processor = OutputProcessor(self.statistics)
        self.tower = tower = TowerSource(self.origin, config)
        with outside_any_mesh():
            described = args, config, model, kernels, notices, tower, speculation
            runners, config = build.start_runners(*described)
            speculators = speculation and start_speculators(
                speculation, runners, self.tokenizer, kernels, notices
            )
        loops, parts = [], (self.output_processor, self.statistics, self.args.async_scheduling)
        for runner, speculator in itertools.zip_longest(runners, speculators or ()):
            runner.returns_candidates = args.return_sampling_mask
            own = runner, *parts
            loops.append(SpeculativeLoop(speculator, *own) if speculator else Loop(*own))
        self.replicas = Replicas(loops) if loops[1:] else OneReplica(loops)
        # The first replica holds the weights that are read and replaced. The others copy them.
        self.loop, self.model_runner = loops[0], (runner := runners[0])
        self.runners = [each for loop in loops for each in loop.runners]  # Drafters' are included.
        self.encoders = [each.images for each in runners if each.images]
        if runner.hardware.is_gpu and (idle := idle_cards_notice(runner.placement, len(loops))):
            notices.say(idle)
        self.config = config = dataclasses.replace(config, model=name)
        loaded = source, runner.store, runner.limits, self.tokenizer, self.generation
        sizes = images.sizes if (images := self.model_runner.images) else None
        pictures = PictureIntake(args, config, self.tokenizer, sizes, tower.check)
        self.input_processor = InputProcessor(args, config, *loaded, pictures)
        self.output_queue = OutputQueue()  # `LLMEngine` reads this. Each call of `LLM` has its own.
        self._duplicates = Duplicates() if self.args.enable_prefix_caching else None
        self.lock = EngineLock(self)
        self.asleep: set[str] = set()  # The tags that `wake_up` has yet to restore.
        self.closed = False
        self._withdrawn: list[OutputQueue] = []  # Queues whose requests have yet to be aborted.
        # This frees the device even if a cycle of unfinished requests holds the model runner.
        for runner in self.runners:
            weakref.finalize(self, runner.close).atexit = False

    def step(self) -> None:
        """Runs one step. The caller holds the lock."""
        self.check_awake()
        try:
            self.lock.mutate(self.replicas.step)
        except UnreadablePicture as error:
            self._fail_unreadable(error)

    def _fail_unreadable(self, error: UnreadablePicture) -> None:
        """Ends the requests whose pictures are gone. The others go on, as after any failed step."""
        failed = []
        for name, request in self.requests.items():
            pictures = request.input.images.pictures if request.input.images else []
            for number, picture in enumerate(pictures):
                if problem := str(error) if picture is error.picture else picture.problem():
                    request.abort_reason = f"Picture at index {number}: {problem}"
                    failed.append(name)
                    break
        for images in self.encoders:  # Another file may have the same content.
            images.look_ahead.drop(error.picture.digest)
        self.abort(failed, report=True)
        self.output_processor.outcomes[Outcome.UNREADABLE] += len(failed)

    @property
    def scheduler(self) -> Scheduler[Any]:
        """The first replica's scheduler."""
        return self.loop.scheduler

    @property
    def is_paused(self) -> bool:
        """Whether the engine sleeps. After `sleep(level=2)` that lasts until weights are back."""
        return not self.closed and bool(self.asleep or self.model_runner.store.lacks_weights)

    @property
    def requests(self) -> dict[str, Request]:
        """The requests whose last output has not been delivered, by id."""
        return self.output_processor.requests

    def active_ids(self) -> set[str]:
        """Returns the ids of the requests whose last output the caller has not yet taken."""
        return self.lock.run(
            lambda: {*self.requests, *(output.request_id for output in self.output_queue.outputs)}
        )

    def is_in_use(self, request_id: str) -> bool:
        return request_id in self.requests or self.output_queue.holds(request_id)

    def check_unused(self, request_id: str) -> None:
        if self.is_in_use(request_id):
            message = f"Request id {request_id!r} is in use. Choose another, or abort it first."
            raise VLLMValidationError(message, parameter="request_id", value=request_id)

    def add(self, results: Iterable[Request | Exception], output_queue: OutputQueue) -> None:
        """Queues the requests among the input processor's results. Their ids must be unused.

        They are one job, and run in the order that suits it.
        """
        requests = [result for result in results if isinstance(result, Request)]
        if requests[1:]:
            job_order.plan((each.sequences for each in requests), self.args.block_size)
        self.lock.run(self._add, requests, output_queue, mutates=True)

    def _add(self, requests: list[Request], output_queue: OutputQueue) -> None:
        self.output_processor.add_requests(requests, output_queue)
        known = self._duplicates
        leaders = (each for each in requests if not (known and known.follows_another(each)))
        self.replicas.add([seq for request in leaders for seq in request.sequences])

    def abort(self, request_ids: Iterable[str], *, report: bool = False) -> None:
        """Ends requests. With `report` each gives a last output, and otherwise none remains."""
        self.lock.run(self._abort, set(request_ids), report, mutates=True)

    def _abort(self, request_ids: set[str], report: bool) -> None:
        self.replicas.settle(only_drafts=True)
        if not report:
            waiting = self.output_queue.outputs
            self.output_queue.outputs = [o for o in waiting if o.request_id not in request_ids]
        self.replicas.free(self.output_processor.abort(request_ids, report=report).finished)
        for images in self.encoders:
            images.look_ahead.advance()

    def withdraw(self, output_queue: OutputQueue) -> None:
        """Aborts a caller's requests. The garbage collector may call this during a step."""
        self._withdrawn.append(output_queue)
        if not self.lock.is_held:
            self.lock.run(lambda: None)  # Taking the lock calls `abort_withdrawn`.

    def abort_withdrawn(self) -> None:
        while self._withdrawn:
            self.abort(self._withdrawn[0].unfinished)
            del self._withdrawn[0]

    def update_weights(self, weights: Any) -> None:
        """Replaces weights. Unfinished requests are computed again under the new ones."""
        runner, tower = self.model_runner, None
        weights = as_tensors_or_tree(weights)
        if isinstance(weights, Mapping):
            weights = with_classifier(self.config.hf_config, runner.store.skeleton, weights)
        if runner.images and isinstance(weights, Mapping):
            own = {name: each for name, each in weights.items() if VISION.match(str(name))}
            if own and self.tower.is_usable():  # Text goes on without it.
                tower = self.lock.run(runner.images.weights).checked(own)
        self.lock.run(self._update_weights, runner.store.checked(weights), tower, mutates=True)

    def _update_weights(self, update: Update, tower: Update | None) -> None:
        for request in self.requests.values():
            request.restart_prompt_outputs()
        self.reset_scheduler()
        self.model_runner.forget_weights()
        self.model_runner.store.apply(update)
        self.replicas.copy_weights()
        if tower:
            for images in self.encoders:
                images.release()
            self.encoders[0].weights().apply(tower)

    def warmup(self, use_tqdm: BarOption) -> None:
        self.check_awake()
        generates = "generate" in self.config.supported_tasks
        tasks = []
        for loop in self.replicas.loops:
            tasks += loop.runner.warmup_tasks(generates=generates)
            for drafter in loop.runners[1:]:
                tasks += drafter.warmup_tasks(generates=True)
            if generates and not loop.runners[1:]:  # A drafter's model rules bursts out.
                tasks += loop.bursts.warmup_tasks()
        with open_bar(use_tqdm, len(tasks), "Compiling") as bar:
            for task in tasks:
                self.lock.run(self._between_steps, task, mutates=True)
                bar.update()

    def _between_steps(self, task: Callable[[], object]) -> None:
        self.replicas.settle()
        task()

    def reset_scheduler(self) -> None:
        """Forgets every page of the KV cache. The host has all tokens, so requests recompute."""
        self.replicas.reset()
        sequences = [seq for request in self.requests.values() for seq in request.sequences]
        for seq in sequences:
            seq.twins = seq.leader = None  # An exception may have left one a token ahead.
        self.replicas.add(sequences)

    def rebuild_from_host(self) -> None:
        """Recovers from an exception in the middle of a change, such as a second Ctrl-C."""
        half_aborted = {name for name, request in self.requests.items() if request.finished}
        # This also records the requests that ended just before the exception.
        self.output_processor.abort(half_aborted, report=True)
        self.reset_scheduler()
        for runner in self.runners if "kv_cache" not in self.asleep else ():
            runner.reset()

    def close(self) -> None:
        """Closes the engine. From a signal handler, that takes effect when the step ends."""
        self.closed = True
        self.lock.run(lambda: None)  # Giving the lock back calls `free_memory`.

    def free_memory(self) -> None:
        self.replicas.reset()
        self.requests.clear()
        self.output_queue.take()
        for runner in self.runners:
            runner.close()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(CLOSED)

    def check_awake(self) -> None:
        self.check_open()
        if self.asleep:
            raise RuntimeError(f"The engine is asleep ({sorted(self.asleep)}). Call wake_up().")
        self.model_runner.store.check()
