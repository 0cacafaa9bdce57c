"""Holds what all the requests to one server share: its models and its limits."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.pump import Pump
from jaxllm.entrypoints.asks import Ask
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator
from jaxllm.errors import shown
from jaxllm.lora.request import LoRARequest
from jaxllm.server.errors import HttpError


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
    adapters: Mapping[str, Callable[[], LoRARequest | None]]  # Each gives what its id now means.
    vocab_size: int
    max_body_bytes: int
    max_pending: int
    _holds: set[Hold] = dataclasses.field(default_factory=set)

    @contextlib.contextmanager
    def holding(self) -> Iterator[Hold]:
        """Gives a request a place for one sample, which `enlarge` can add to."""
        self.enlarge(hold := Hold(), 1)
        self._holds.add(hold)
        try:
            yield hold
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

    def name_of(self, ask: Ask) -> str:
        """Returns the name of the model or the adapter to answer with."""
        name = ask.adapter or ask.model or self.translator.names[0]
        if name not in [*self.translator.names, *self.adapters]:
            raise self.no_model(name)
        return str(name)

    def adapter_for(self, name: str) -> LoRARequest | None:
        if name not in self.adapters:
            return None
        if (request := self.adapters[name]()) is None:
            raise HttpError(404, f"The adapter {name!r} was removed.", "model_not_found", "model")
        return request

    def no_model(self, name: Any) -> HttpError:
        names = [*self.translator.names, *self.adapters]
        message = f"There is no model {shown(name)}. The models are {names}."
        return HttpError(404, message, "model_not_found", "model")
