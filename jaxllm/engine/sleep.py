"""Frees the engine's device memory, for example for a trainer, and takes it back later."""

import collections
import functools
import threading
from collections.abc import Collection, Iterable

from jaxllm._utils.checks import as_list, check_integer
from jaxllm.engine.core import EngineCore
from jaxllm.engine.requests.base import ABORTED, PromptOnlyRequest
from jaxllm.engine.requests.outcomes import Outcome, warn_of
from jaxllm.errors import invalid

_TAGS = ("scheduling", "kv_cache", "weights")
_MODES = ("abort", "wait", "keep")


def sleep(core: EngineCore, level: int, mode: str) -> None:
    """Aborts, finishes or keeps the requests as `mode` says, and puts the engine to sleep."""
    check_integer("level", level, 0, 2)
    if mode not in _MODES:
        raise invalid("mode", mode, f"be one of {_MODES}")
    core.check_open()
    if mode == "abort":
        _abort_all(core)
    if mode == "wait" and core.asleep == {"scheduling"}:
        core.asleep.clear()
    while mode == "wait" and core.requests and not core.is_paused:
        core.step()
    core.lock.run(_release, core, level, mutates=True)


def _abort_all(core: EngineCore) -> None:
    """Ends every request with an error, since its caller may not be the one who asked to sleep."""
    # The outputs of a step that `abort` would finish must not get the reason.
    core.lock.run(functools.partial(core.replicas.settle, only_drafts=True), mutates=True)
    unfinished = 0
    for request in core.requests.values():
        request.abort_reason = ABORTED
        running = sum(not seq.finish_reason for seq in request.sequences)
        unfinished += 1 if isinstance(request, PromptOnlyRequest) else running
    core.abort(list(core.requests), report=True)
    warn_of(collections.Counter({Outcome.ABORTED: unfinished}))


def _release(core: EngineCore, level: int) -> None:
    """Pauses scheduling, and from level 1 frees the KV cache and the weights on the device."""
    core.lock.sleeper = threading.get_ident()
    core.asleep.update(_TAGS if level else _TAGS[:1])
    if level:
        core.reset_scheduler()
        for runner in core.runners:
            runner.release()
            # No trainer gives a drafter's weights back, so the host always keeps those.
            runner.store.release(keep=level == 1 or runner is not core.model_runner)
            if runner.images and runner.images.store:  # Likewise. The next picture restores them.
                runner.images.store.release(keep=True)


def wake_up(core: EngineCore, tags: Iterable[str] | None) -> None:
    """Restores the parts of the engine that `tags` names, or all of them."""
    tags = _TAGS if tags is None else as_list("tags", [tags] if isinstance(tags, str) else tags)
    if not all(tag in _TAGS for tag in tags):
        raise invalid("tags", tags, f"be among {_TAGS}")
    core.lock.run(_restore, core, tags, mutates=True)


def _restore(core: EngineCore, tags: Collection[str]) -> None:
    for runner in core.runners:
        if "weights" in tags:
            runner.store.restore()
        if "kv_cache" in tags and "kv_cache" in core.asleep:
            runner.reset()
    core.asleep.difference_update(tags)
    if tags and core.asleep == {"scheduling"}:  # With all memory back, scheduling resumes too.
        core.asleep.clear()
