"""Defines the jobs with pictures, and gives transformers the part of vLLM's API that they use."""

import functools
import importlib
import types
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.jobs.texts import Texts
from benchmarks.jobs.workloads import Job, Scale, Work

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZES = (640, 480), (500, 375), (427, 640), (800, 600)
_BATCH, _TOKENS = 16, 24


class Transformers:
    """Answers conversations with `generate`, in padded batches."""

    def __init__(self, model: str, dtype: str) -> None:
        api = importlib.import_module("transformers")
        self._processor = api.AutoProcessor.from_pretrained(model)
        self._processor.tokenizer.padding_side = "left"
        self._model = api.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def chat(self, asks: list[Any], params: Any, mm_processor_kwargs: Any, **_: Any) -> list[Any]:
        found, count = [], params.max_tokens
        for start in range(0, len(asks), _BATCH):
            parts = [ask[0]["content"] for ask in asks[start : start + _BATCH]]
            turns = [[{"role": "user", "content": [{"type": "image"}, text]}] for _, text in parts]
            inputs = self._processor(
                text=self._processor.apply_chat_template(turns, add_generation_prompt=True),
                images=[[picture["image_pil"]] for picture, _ in parts],
                padding=True,
                return_tensors="pt",
                **mm_processor_kwargs,
            )
            found += self._model.generate(**inputs, min_new_tokens=count, max_new_tokens=count)
        return found


def _picture(texts: Texts, size: tuple[int, int]) -> Image.Image:
    """Returns patches of colour. What a picture shows makes no difference to the work."""
    rng = np.random.default_rng(texts.getrandbits(64))
    return Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize(size)


def _asking(
    count: int, questions: int, options: Any, api: Any, llm: Any, texts: Texts, scale: Scale
) -> Work:
    """Each question goes to every picture in turn."""
    pictures = [_picture(texts, _SIZES[n % len(_SIZES)]) for n in range(scale(count))]
    asks = [
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": picture}, part]}]
        for part in [
            {"type": "text", "text": f"Does it show this? {texts.passage(8)}"}
            for _ in range(questions)
        ]
        for picture in pictures
    ]
    kind = getattr(api, "SamplingParams", types.SimpleNamespace)
    params = kind(temperature=0, max_tokens=_TOKENS, ignore_eos=True)
    return lambda: len(llm.chat(asks, params, use_tqdm=False, mm_processor_kwargs=options))


JOBS: dict[str, Job] = {
    "tiles": functools.partial(_asking, 2, 1, {}),
    "thumbnails": functools.partial(_asking, 16, 1, {"do_image_splitting": False}),
    "questions": functools.partial(_asking, 1, 10, {"size": {"longest_edge": 1024}}),
}
