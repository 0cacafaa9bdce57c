"""Holds what all the requests to one server share: its models and its limits."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.pump import Pump
from jaxllm.engine.workers import Workers
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator
from jaxllm.errors import shown
from jaxllm.models.loader.config import ModelConfig
from jaxllm.server.adapters import ServedAdapters
from jaxllm.server.errors import HttpError

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Hold:
    """Stands for one request's place in the queue."""

    samples: int = 0
    mailbox: Mailbox | None = None  # It is set once the engine has the request.

    @property
    def pending(self) -> int:
        """Counts nothing once the engine is done, however long the client takes to read."""
        return 0 if self.mailbox and not self.mailbox.unfinished else self.samples


@dataclasses.dataclass
class Service:
    pump: Pump
    translator: Translator
    scores: OpenAiScores
    adapters: ServedAdapters
    config: ModelConfig
    max_body_bytes: int
    max_pending: int
    experts_a_token: int  # The ids in `routed_experts` for one token, or 0 if there are none.
    _holds: set[Hold] = dataclasses.field(default_factory=set)
    _workers: Workers = dataclasses.field(default_factory=Workers)

    @contextlib.contextmanager
    def holding(self, hold: Hold) -> Iterator[None]:
        """Gives a request a place for one sample, which `enlarge` can add to."""
        self.enlarge(hold, 1)
        self._holds.add(hold)
        try:
            yield
        finally:
            self._holds.discard(hold)

    def enlarge(self, hold: Hold, samples: int) -> None:
        if samples > (most := self.max_pending):
            raise HttpError(400, f"It has {samples} samples, past --max-pending={most}. Split it.")
        if samples > hold.samples:
            if sum(each.pending for each in self._holds) + samples - hold.samples > most:
                message = f"The queue is at its limit of {most} samples. Try again later."
                raise HttpError(429, message, "queue_full")
            hold.samples = samples

    async def aside(self, function: Callable[..., T], *args: Any) -> T:
        """Runs slow work on threads that no request of the model waits for."""
        return await asyncio.wrap_future(self._workers.submit(function, *args))

    @property
    def names(self) -> list[str]:
        return [*self.translator.names, *self.adapters.ids]

    def name_of(self, given: Any) -> str:
        """Returns the name of the model or the adapter to answer with."""
        if (name := given or self.translator.names[0]) not in self.names:
            raise self.no_model(name)
        return str(name)

    def no_model(self, name: Any) -> HttpError:
        message = f"There is no model {shown(name)}. The models are {self.names}."
        return HttpError(404, message, "model_not_found", "model")
