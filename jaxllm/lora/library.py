"""Caches an engine's adapters on the host, by id."""

import dataclasses
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.lora import files
from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.lora.base_model import BaseModel
from jaxllm.lora.request import LoRARequest
from jaxllm.lora.trainable import TrainableAdapter
from jaxllm.models.loader.source import Source


class _Origin(NamedTuple):
    """Records where the adapter with some id came from, and what it was then."""

    name: str
    path: str
    stamp: object
    digest: bytes
    request: "weakref.ref[LoRARequest]"

    def is_of(self, request: LoRARequest) -> bool:
        """Returns whether a request names the same files, or is the one that brought the arrays."""
        is_same_source = (self.name, self.path) == (request.lora_name, request.lora_path)
        return is_same_source and (bool(self.path) or self.request() is request)


class Library:
    """Caches adapters by id, and evicts the least recently used ones that are not pinned.

    A request holds a reference to its own adapter, so eviction and removal cannot affect it.
    """

    def __init__(self, targets: Targets, capacity: int, hub: Source, base: BaseModel) -> None:
        """Creates an empty cache. `hub` supplies the options for downloads."""
        self.targets, self._capacity, self._hub, self._base = targets, capacity, hub, base
        self._kept: OrderedDict[int, Adapter] = OrderedDict()
        self._origins: dict[int, _Origin] = {}  # These outlive eviction, to notice a change.
        # An adapter that was evicted but is still in use need not be read again.
        self._alive: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        self._pinned: set[int] = set()
        self.served: set[int] = set()  # A server's adapters are never evicted either.
        self._lock = threading.RLock()  # Requests are prepared on several threads.
        # One adapter is read at a time. Only threads that need to read one wait for this lock.
        self._reading = threading.RLock()

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._kept)

    def pinned(self) -> set[Adapter]:
        with self._lock:
            return {self._kept[number] for number in self._pinned}

    def request_for(self, number: int) -> LoRARequest | None:
        """Returns a request for whichever adapter now has this id, if one has."""
        with self._lock:
            return LoRARequest(self._origins[number].name, number) if number in self._kept else None

    def get(self, request: LoRARequest | TrainableAdapter) -> Adapter:
        """Returns a request's adapter, and loads it if it is not cached.

        Without `load_inplace`, it raises if another cached adapter has the same id, or if this
        one has changed since it was first read. A `TrainableAdapter` takes no id, and so
        replaces none.
        """
        if isinstance(request, TrainableAdapter):
            return self._read(request.request())
        if not isinstance(request, LoRARequest):
            raise TypeError(f"Expected jaxllm's LoRARequest, got {type(request)}.")
        request.check()
        if known := self._cached(request):
            return known
        with self._reading:
            if known := self._cached(request):  # Another thread may just have read it.
                return known
            stamp, adapter = files.stamp(request.lora_path), self._read(request)
            with self._lock:
                return self._keep(int(request.lora_int_id), self._admit(request, adapter, stamp))

    def _keep(self, number: int, adapter: Adapter) -> Adapter:
        self._kept[number] = self._alive[number] = adapter
        self._kept.move_to_end(number)
        needed = {*self._pinned, *self.served, number}
        spare = [n for n in self._kept if n not in needed]
        for other in spare[: max(len(self._kept) - self._capacity, 0)]:
            del self._kept[other]
        return adapter

    def _cached(self, request: LoRARequest) -> Adapter | None:
        """Returns a request's adapter, or None if it must be read."""
        number, path = int(request.lora_int_id), request.lora_path
        with self._lock:
            known, then = self._alive.get(number), self._origins.get(number)
            if not path and request.lora_tensors is None:
                if not (known and then and then.name == request.lora_name):
                    rule = "be set, unless the engine has this name and id"
                    raise invalid("lora_path", path, rule)
                return self._keep(number, known)
            if request.load_inplace or not (known and then and then.is_of(request)):
                return None
            return self._keep(number, known) if files.stamp(path) in (None, then.stamp) else None

    def _admit(self, request: LoRARequest, adapter: Adapter, stamp: object) -> Adapter:
        """Checks an adapter that was just read against what its id stood for, and records it."""
        number, name, path = int(request.lora_int_id), request.lora_name, request.lora_path
        known, then = self._alive.get(number), self._origins.get(number)
        if request.load_inplace:
            then = None
        if then and then.is_of(request) and adapter.digest != then.digest:
            message = f"Adapter {name!r} has changed since it was first read."
            raise VLLMValidationError(
                f"{message} Pass load_inplace=True to use it as it is now, or give it a new id.",
                parameter="lora_request",
                in_json=f"{message} Put it back as it was.",
            )
        if then and number in self._kept and not (then[:2] == (name, path) and adapter == known):
            rule = f"not be that of another adapter, {then[:2]}, unless load_inplace=True"
            raise invalid("lora_int_id", number, rule)
        self._origins[number] = _Origin(name, path, stamp, adapter.digest, weakref.ref(request))
        return known if known and adapter == known else adapter  # The host holds only one copy.

    def remove(self, number: int) -> bool:
        with self._lock:
            self._pinned.discard(number)
            self._alive.pop(number, None)
            self._origins.pop(number, None)
            return self._kept.pop(number, None) is not None

    def pin(self, number: int) -> None:
        with self._lock:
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
            adapter = Adapter.build(config, tensors, self.targets)
            named = adapter.origin["base_model_name_or_path"]
            if not request.base_model_name and self._base.differs_from(named, [*adapter.factors]):
                raise ValueError(
                    f"It was trained for {named!r}, and this is {self._base.name!r}. To use it "
                    "all the same, give its LoRARequest or its --lora-modules a base_model_name."
                )
            return adapter
        except (ValueError, OSError) as error:
            parameter = getattr(error, "parameter", "lora_path")
            message = f"Adapter {request.lora_name!r}: {error}"
            raise VLLMValidationError(message, parameter=parameter, value=request) from error
