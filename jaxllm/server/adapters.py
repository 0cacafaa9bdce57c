"""Keeps the LoRA adapters that a server's clients can name as their model."""

import itertools
import threading
from collections.abc import Sequence

from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.errors import invalid, shown
from jaxllm.lora.request import LoRARequest
from jaxllm.server.errors import HttpError

_IDS = itertools.count(2**30)  # For adapters that clients load. An owner's own ids are far lower.


class ServedAdapters:
    """Maps names to the ids of an engine's adapters, which the engine then never evicts."""

    def __init__(self, engine: LLMEngine, models: list[str], first: Sequence[LoRARequest]) -> None:
        """`models` holds the names of the model itself."""
        for what, values in (
            ("name", [*models, *(each.name for each in first)]),
            ("id", [each.adapter_id for each in first]),
        ):
            if len(set(values)) < len(values):
                raise invalid("adapters", values, f"each have a {what} of their own")
        self._engine, self._models, self._changing = engine, models, threading.Lock()
        self.ids: dict[str, int] = {}  # It is replaced and never changed, so readers need no lock.
        for each in first:
            self._add(each)

    def request_for(self, name: str) -> LoRARequest | None:
        """Returns a request for whichever adapter now has this name, or None for the model."""
        if name in self._models:
            return None
        if not ((number := self.ids.get(name)) and (request := self._current(number))):
            message = f"The adapter {shown(name)} was removed."
            raise HttpError(404, message, "model_not_found", "model")
        return request

    def load(self, name: str, path: str, base_model_name: str | None, load_inplace: bool) -> None:
        """Reads an adapter while the engine goes on. If that fails, nothing has changed."""
        with self._changing:
            if name in self._models:
                raise invalid("lora_name", name, "differ from the model's own names")
            if (number := self.ids.get(name)) and self._current(number) and not load_inplace:
                raise invalid("lora_name", name, "be new, unless load_inplace is true")
            self._add(LoRARequest(name, number or next(_IDS), path, base_model_name, load_inplace))

    def unload(self, name: str) -> None:
        """Removes an adapter. Requests that already have it go on."""
        with self._changing:
            if (number := self.ids.get(name)) is None:
                message = f"There is no adapter {shown(name)}. The adapters are {[*self.ids]}."
                raise HttpError(404, message, "model_not_found", "lora_name")
            self.ids = {other: its for other, its in self.ids.items() if other != name}
            self._engine.input_processor.library().served.discard(number)
            self._engine.remove_lora(number)

    def _current(self, number: int) -> LoRARequest | None:
        return self._engine.input_processor.library().request_for(number)

    def _add(self, request: LoRARequest) -> None:
        library = self._engine.input_processor.library()
        was_served = request.adapter_id in library.served
        library.served.add(request.adapter_id)
        try:
            library.get(request)
        except BaseException:
            if not was_served:
                library.served.discard(request.adapter_id)
            raise
        self.ids = self.ids | {request.name: request.adapter_id}
