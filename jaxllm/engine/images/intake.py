"""Checks a prompt's pictures on threads, and then writes their tokens into the prompt."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm._utils.columns import is_null, plain
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.images import placeholders
from jaxllm.engine.images.embeds import Embeds, checked_embeds, embeds_in
from jaxllm.engine.text.prompts import Media, Prompt, checked_ids
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.vision import Vision
from jaxllm.models.vision.processor import Layout, Processor
from jaxllm.multimodal.inputs import Picture
from jaxllm.multimodal.sources import Source, name_of
from jaxllm.multimodal.urls import Access
from jaxllm.runner.vision.look_ahead import THREADS
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.scheduler.images import PromptImages

_HELD_BYTES = 2**30  # A lazy job reads no further while its pictures' sources take this much.


@dataclasses.dataclass
class Reading:
    """Holds what the prompts of one call share, so that a picture in several is read once."""

    copies: bool = True  # The caller goes on before the pictures are encoded, and may change them.
    # By the picture's name or `id`, which stays its own since the entry also holds the object.
    started: dict[Any, tuple[Future[Any], Any]] = dataclasses.field(default_factory=dict)

    def __enter__(self) -> "Reading":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        for future, _given in self.started.values() if kind else ():
            future.cancel()


class PictureIntake:
    """Takes a prompt through three stages: `start`, `expand`, and after tokenising `place`."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        tokenizer: Any,
        sizes: EncoderSizes | None,
        check_tower: Callable[[], object],
    ) -> None:
        self._args, self._config, self._tokenizer, self._sizes = args, config, tokenizer, sizes
        self._check_tower, self._lock = check_tower, threading.Lock()
        self._pool = ThreadPoolExecutor(THREADS, "jaxllm-intake")
        self._processors: dict[str, Processor] = {}
        self._sources: weakref.WeakSet[Source] = weakref.WeakSet()

    @property
    def vision(self) -> Vision:
        """Raises unless the engine takes pictures."""
        if not isinstance(vision := self._config._vision, Vision):
            message = f"This engine takes no pictures. {vision}"
            public = "This model takes no pictures."
            raise VLLMValidationError(message, parameter="multi_modal_data", in_json=public)
        return vision

    @property
    def is_full(self) -> bool:
        """Whether waiting pictures take so much memory that a lazy job should read no more."""
        with self._lock:
            return sum(source.held for source in self._sources) >= _HELD_BYTES

    def spell(self, token: int) -> str:
        if not isinstance(text := self._tokenizer.convert_ids_to_tokens(token), str):
            raise invalid("tokenizer", self._tokenizer.name_or_path, f"have the token {token}")
        return text

    def start(
        self, prompt: Prompt, reading: Reading, options: Any = None, *, is_remote: bool = False
    ) -> None:
        """Begins to check a prompt's pictures. `options` are the call's `mm_processor_kwargs`."""
        if not (media := prompt.media) or media.checks is not None:
            return
        if not (pictures := self._listed(media.data)) and not self._sizes:
            prompt.media = None
            return
        if prompt.embeds is not None:
            raise unsupported("multi_modal_data", "…", "A prompt with prompt_embeds takes none.")
        if len(pictures) > (most := self._args.picture_limit):
            rule = f"have at most {most} picture(s), which is limit_mm_per_prompt"
            raise invalid("multi_modal_data", len(pictures), rule)
        key, processor = self._processor(options, media.options)
        hosts = tuple(self._args.allowed_media_domains or ())
        access = Access(self._args.allowed_local_media_path, hosts, is_remote)
        checks = []
        for number, given in enumerate(pictures):
            with _naming(number, name := name_of(given)):
                own = given if isinstance(given, str | Path) else id(given), key, is_remote
                if own not in reading.started:
                    check = self._check(given, key, processor, access, reading)
                    reading.started[own] = check, given
                checks.append((reading.started[own][0], name))
        prompt.media = Media(None, checks=checks, text=prompt.text, processor=processor)

    def expand(self, prompt: Prompt) -> None:
        """Waits for the checks, and replaces each placeholder with what its picture takes."""
        if not (media := prompt.media) or media.planned is not None:
            return
        planned, tokens = [], 0
        for number, (check, name) in enumerate(media.checks or ()):
            with _naming(number, name):
                picture, layout = check.result()
            planned.append((_salted(picture, prompt.cache_salt), layout))
            if (tokens := tokens + picture.tokens) > self._config.max_model_len:
                raise self.too_long(f"more than {tokens}", media)
        placeholder, token = media.processor.placeholder(self.spell), self._token
        if prompt.ids is None:
            if not placeholders.is_expanded(str(prompt.text).count(self.spell(token)), planned):
                prompt.text = placeholders.in_text(str(prompt.text), placeholder, planned)
        else:
            ids = checked_ids(prompt.ids, self._config.get_vocab_size())
            if not placeholders.is_expanded(int(np.count_nonzero(ids == token)), planned):
                encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
                prompt.ids = placeholders.in_ids(ids, placeholder, planned, encode)
        prompt.media = dataclasses.replace(media, planned=planned) if planned else None

    def place(self, prompt: Prompt) -> None:
        """Gives a prompt with checked ids all of its pictures' tokens, and says where they lie."""
        if not ((media := prompt.media) and media.planned):
            return
        if not (found := placeholders.repeated(prompt.ids, self._token, media.planned)):
            count = int(np.count_nonzero(prompt.ids == self._token))
            raise placeholders.miscount(self.spell(self._token), count, len(media.planned))
        prompt.ids, prompt.text = found[0], media.text
        prompt.images = PromptImages(tuple(found[1]), bool(self.vision.tower.two_way))

    def too_long(self, length: int | str, media: Media) -> VLLMValidationError:
        return VLLMValidationError(
            f"This model's maximum context length is {self._config.max_model_len} tokens. The "
            f"prompt has {length} tokens with its pictures, and the output needs room too. "
            f"{media.processor.how_to_shrink}, shorten the text, or raise max_model_len.",
            parameter="prompt",
            code="context_length_exceeded",
        )

    @property
    def _token(self) -> int:
        return int(self.vision.processor.config.image_token_id)

    def _listed(self, data: Any) -> list[Any]:
        """Returns the unchecked pictures of a `multi_modal_data`, some perhaps as `Embeds`."""
        if not isinstance(data, Mapping):
            raise invalid("multi_modal_data", type(data), "be a dict like {'image': picture}")
        for kind, its in data.items():
            if kind != "image" and not is_null(its) and not (type(its) is list and not its):
                raise unsupported("multi_modal_data", str(kind), "Its only key is 'image'.")
        given: Any = data.get("image")
        if is_null(given):
            return []
        is_many = getattr(given, "ndim", 0) in (1, 4) or isinstance(given, list | tuple)
        found: list[Any] = []
        for each in given if is_many else [given]:
            found += embeds_in(each, self.vision, enabled=self._args.enable_mm_embeds) or [each]
        return found

    def _processor(self, *options: Any) -> tuple[str, Processor]:
        """Returns the processor with these options on top of the engine's, and a key for them."""
        for each in options:
            if not isinstance(each, Mapping | None):
                raise invalid("mm_processor_kwargs", each, "be a dict")
        own = [plain(each, drop_nulls=True) for each in options if each]
        key = json.dumps(own, sort_keys=True, default=repr)
        with self._lock:
            if key not in self._processors:
                processor = self.vision.processor
                for each in own:
                    processor = processor.with_options(each)
                processor.normalisation  # noqa: B018 - only one thread may import transformers' part
                self._processors = dict([*self._processors.items()][-15:]) | {key: processor}
            return key, self._processors[key]

    def _check(
        self, given: Any, key: str, processor: Processor, access: Access, reading: Reading
    ) -> Future[tuple[Picture, Layout]]:
        if isinstance(given, Embeds):
            checked: Future[tuple[Picture, Layout]] = Future()
            checked.set_result(self._fitting(*checked_embeds(given, self.vision, self.spell)))
            return checked
        with self._lock:
            self._check_tower()
        source, background = Source(given, copies=reading.copies), self._args.picture_background
        with self._lock:
            self._sources.add(source)

        def check() -> tuple[Picture, Layout]:
            digest, size = source.inspect(access, background)
            layout = processor.layout(*size, self.spell)
            digest = hashlib.sha256(digest + key.encode()).digest()
            load = functools.partial(_views, source, background, processor)
            return self._fitting(Picture(digest, layout.grids, load, source.problem), layout)

        return self._pool.submit(check)

    def _fitting(self, picture: Picture, layout: Layout) -> tuple[Picture, Layout]:
        assert self._sizes
        size, shrink = max(grid.size for grid in picture.grids), self.vision.processor.how_to_shrink
        if size <= self._config.max_model_len:  # Otherwise the prompt's own error says more.
            if picture.embeds is None and size > self._sizes.largest_view:
                raise ValueError(
                    f"It takes {size} tokens, and the memory was planned for "
                    f"{self._sizes.largest_view}. {shrink}, or give the engine these options too."
                )
            if self.vision.tower.two_way and size > self._sizes.largest_two_way:
                raise ValueError(
                    f"Its {size} tokens see each other, so one step must run them all. Start the "
                    f"engine with max_num_batched_tokens={size} or more."
                )
        return picture, layout


def _salted(picture: Picture, cache_salt: str | None) -> Picture:
    """Keeps the tower's results apart for each salt, since timing would show who had a picture."""
    if cache_salt is None:
        return picture
    digest = hashlib.sha256(picture.digest + ascii(cache_salt).encode()).digest()
    return dataclasses.replace(picture, digest=digest)


def _views(source: Source, background: Any, processor: Processor) -> list[Any]:
    return processor.views(source.image(background))


@contextlib.contextmanager
def _naming(number: int, name: str) -> Iterator[None]:
    """Returns a context that turns any error into one that names the picture."""
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds.
        problem = getattr(error, "strerror", None) or str(error)
        if not problem.endswith("."):
            problem = f"It cannot be read ({problem:.200}). Mend or replace it."
        parameter = getattr(error, "parameter", "multi_modal_data")
        message = f"Picture at index {number}{name}: {problem}"
        raise VLLMValidationError(message, parameter=parameter) from error
