"""Caches an engine's adapters on the host, by id."""

import dataclasses
import os
import weakref
from collections import OrderedDict
from collections.abc import Mapping

from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.lora import files
from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.lora.request import LoRARequest
from jaxllm.models.loader.source import Source


class Library:
    """Caches adapters by id, and evicts the least recently used ones that are not pinned.

    A request holds a reference to its own adapter, so eviction and removal cannot affect it.
    """

    def __init__(self, targets: Targets, capacity: int, hub: Source) -> None:
        """Creates an empty cache. `hub` supplies the options for downloads."""
        self.targets, self._capacity, self._hub = targets, capacity, hub
        self._kept: OrderedDict[int, Adapter] = OrderedDict()
        self._origins: dict[int, tuple[str, str]] = {}  # The name and path of each id.
        self._read_from: weakref.WeakValueDictionary[int, LoRARequest] = (
            weakref.WeakValueDictionary()
        )
        # An adapter that was evicted but is still in use need not be read again.
        self._alive: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        self._pinned: set[int] = set()

    def ids(self) -> set[int]:
        return set(self._kept)

    def pinned(self) -> set[Adapter]:
        return {self._kept[number] for number in self._pinned}

    def get(self, request: LoRARequest) -> Adapter:
        """Returns a request's adapter, and loads it if it is not cached.

        Raises if another cached adapter has the same id, unless `load_inplace` is set.
        """
        if not isinstance(request, LoRARequest):
            raise TypeError(f"Expected jaxllm's LoRARequest, got {type(request)}.")
        request.check()
        number, origin = int(request.lora_int_id), (request.lora_name, request.lora_path)
        known = None if request.load_inplace else self._alive.get(number)
        same_origin = known is not None and origin == self._origins[number]
        same_arrays = request.lora_tensors is None or self._read_from.get(number) is request
        adapter = known if known and same_origin and same_arrays else self._read(request)
        if known and number in self._kept and not (same_origin and adapter == known):
            rule = (
                f"not be that of another adapter, {self._origins[number]}, unless load_inplace=True"
            )
            raise invalid("lora_int_id", number, rule)
        if (earlier := self._alive.get(number)) and adapter == earlier:
            adapter = earlier  # The host then holds only one copy.
        self._kept[number] = self._alive[number] = adapter
        self._origins[number], self._read_from[number] = origin, request
        self._kept.move_to_end(number)
        spare = [other for other in self._kept if other not in self._pinned and other != number]
        for other in spare[: max(len(self._kept) - self._capacity, 0)]:
            del self._kept[other]
        return adapter

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        self._alive.pop(number, None)
        return self._kept.pop(number, None) is not None

    def pin(self, number: int) -> None:
        if number not in self._kept:
            raise invalid("lora_id", number, f"be one of list_loras(), {sorted(self._kept)}")
        self._pinned.add(number)

    def _read(self, request: LoRARequest) -> Adapter:
        try:
            if request.lora_tensors is None:
                name = os.path.expanduser(request.lora_path)
                config, tensors = files.read(
                    dataclasses.replace(self._hub, name=name, revision=None)
                )
            else:
                config, tensors = request.peft_config, request.lora_tensors
                config = config.to_dict() if hasattr(config, "to_dict") else config
                if not (isinstance(config, Mapping) and isinstance(tensors, Mapping)):
                    raise ValueError("peft_config and lora_tensors must be dicts.")
            return Adapter.build(config, tensors, self.targets)
        except (ValueError, OSError) as error:
            parameter = getattr(error, "parameter", "lora_path")
            message = f"Adapter {request.lora_name!r}: {error}"
            raise VLLMValidationError(message, parameter=parameter, value=request) from error
