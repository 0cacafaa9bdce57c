"""Finds out whether a model can take pictures, and describes its tower. It reads no weights."""

from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import VLLMValidationError
from jaxllm.models.base import Model
from jaxllm.models.loader.config import ModelConfig, build_config
from jaxllm.models.loader.source import Source
from jaxllm.models.vision import Vision

NO_ROOM = (
    "The memory has no room for the vision tower, so only text runs. A lower max_model_len, or "
    "smaller pictures by mm_processor_kwargs, would need less."
)


def describe_vision(
    args: EngineArgs, source: Source, config: ModelConfig, model: Model
) -> Vision | str:
    """Returns how a multimodal model takes pictures, or the sentence that says why it does not.

    A fault of the tower must not keep anyone from running text, so it is raised for a picture.
    """
    assert config._wrapper
    if args.language_model_only or not args.picture_limit:
        return "Drop language_model_only, and leave limit_mm_per_prompt above 0."
    if args.skip_tokenizer_init:
        return "Their placeholders need a tokenizer. Drop skip_tokenizer_init."
    if not (fields := _processor_fields(source)):
        return f"{args.model!r} has no preprocessor_config.json at hand, to say how to resize them."
    whole = build_config(config._wrapper.model_type, source.read_json("config.json"))
    if whole.vision_config is None:
        return "Its config.json has no vision_config."
    text, options = (model, config.hf_config), args.mm_processor_kwargs or {}
    try:
        vision = Vision.build(whole, text, config.dtype, fields, options)
        vision.processor.largest_view  # noqa: B018 - this checks the sizes in the processor's file
    except VLLMValidationError as error:
        return str(error)
    return vision


def _processor_fields(source: Source) -> dict[str, Any]:
    """Reads the image processor's settings, which transformers now keeps inside the processor's."""
    both = "processor_config.json", "preprocessor_config.json"
    outer, own = (source.read_json(name) if source.is_at_hand(name) else {} for name in both)
    return outer.get("image_processor") or own
