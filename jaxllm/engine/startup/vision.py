"""Finds out whether a model can take pictures, and describes its tower. It reads no weights."""

from typing import Any

from jaxllm._utils.checks import check_integer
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
    text, options = (model, config.hf_config), args.mm_processor_kwargs or {}
    try:
        if not (fields := _processor_fields(source)):
            return "The model has no preprocessor_config.json at hand, to say how to resize them."
        whole = build_config(config._wrapper.model_type, source.read_json("config.json"))
        vision = Vision.build(whole, text, config.dtype, fields, options)
        check_integer("A picture's tokens", vision.processor.largest_view, 1)
    except VLLMValidationError as error:
        return str(error)
    except Exception as error:  # The files may hold anything.
        return f"Its vision_config or its preprocessor_config.json is not valid: {error!r}."
    return vision


def _processor_fields(source: Source) -> dict[str, Any]:
    """Reads the image processor's settings, which transformers now keeps inside the processor's."""
    both = "processor_config.json", "preprocessor_config.json"
    outer, own = (source.read_json(name) if source.is_at_hand(name) else {} for name in both)
    return outer.get("image_processor") or own
