"""Loads a model's tokenizer and its chat template."""

import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, normalizers, pre_tokenizers

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.sentence_transformers import TextSettings
from jaxllm.models.loader.source import Source

_TEKKEN_TOKEN = "<SPECIAL_999>"  # The last of the ids that Mistral's Tekken tokenizers reserve.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_SPLIT = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(
    args: EngineArgs, config: ModelConfig, settings: TextSettings | None = None
) -> Any:
    """Returns transformers' tokenizer, or None with `skip_tokenizer_init`."""
    if args.skip_tokenizer_init:
        return None
    from transformers import AutoTokenizer

    name = os.path.expanduser(args.tokenizer or args.model)
    own = name == args.model
    revision = args.tokenizer_revision or (args.revision if own else None)
    source = Source(name, revision, args.download_dir, args.hf_token)
    # The fix of transformers would change any large tokenizer beside a model of Mistral's family.
    options = source.hub_options | {"fix_mistral_regex": False}
    if own and not config._wrapper:  # transformers picks some tokenizers by the wrapper's type.
        options["config"] = config.hf_config
    if args.code_revision:
        options["code_revision"] = args.code_revision
    if settings is None:
        pools = config.runner_type == "pooling"
        model = Source(args.model, args.revision, args.download_dir, args.hf_token)
        settings = TextSettings.read(model) if pools else TextSettings()
    _fetch_first(source)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            trust_remote_code=args.trust_remote_code,
            mistral_format=False,  # With mistral-common, it would prefer a tekken.json.
            **settings.tokenizer_options | options,
        )
    except (OSError, ValueError, ImportError) as error:
        raise _unusable(source, f" ({error})") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    fast = getattr(tokenizer, "is_fast", False)
    if not fast or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise _unusable(source)
    if config._wrapper:
        _prefer_the_processors_template(tokenizer, source)
    _mend_mistrals_split(tokenizer)
    tokenizer.chat_template = _without_marks(tokenizer.chat_template)
    if args.chat_template:
        template_text(tokenizer, args.chat_template)  # A mistyped file fails now.
    if settings.lower_case:
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    return tokenizer


def _prefer_the_processors_template(tokenizer: Any, source: Source) -> None:
    """Qwen2.5-VL's tokenizer has a template without pictures. As in vLLM, it serves only tools."""
    own = tokenizer.chat_template
    if isinstance(own, dict) or "image" in (own or ""):
        return
    if (found := source.read_json("chat_template.json").get("chat_template")) and found != own:
        tokenizer.chat_template = {"default": found, "tool_use": own} if own else found


def _fetch_first(source: Source) -> None:
    """Fetches the tokenizer's files before transformers does, and refuses a lone tekken.json.

    transformers would go on without a file that it could not fetch, and it misreads a tekken.json.
    """
    if source.find("tokenizer.json"):
        source.find("tokenizer_config.json")
        source.find("chat_template.jinja")
    elif source.is_at_hand("tekken.json"):
        raise _unusable(source)


def _mend_mistrals_split(tokenizer: Any) -> None:
    """Gives Mistral's Tekken tokenizer its own pattern, where it was converted with GPT-4's."""
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence) and _TEKKEN_TOKEN in tokenizer.get_added_vocab():
        first: Any = next(iter(json.loads(steps.__getstate__())["pretokenizers"]), {})
        if "'s|'t|" in first.get("pattern", {}).get("Regex", ""):
            steps[0] = pre_tokenizers.Split(Regex(_TEKKEN_SPLIT), "isolated")


def _unusable(source: Source, cause: str = "") -> ValueError:
    """Returns the error for a model without a usable tokenizer, with advice that fits its files."""
    way_out = f"Pass tokenizer=, or skip_tokenizer_init=True.{cause}"
    if not source.is_at_hand("tokenizer.json"):
        if source.is_at_hand("tekken.json"):
            way_out = (
                "It has only Mistral's tekken.json, which is not read. Pass as tokenizer= the same "
                "model in Hugging Face's format, which has a tokenizer.json."
            )
        elif source.is_at_hand("tokenizer.model") and not importlib.util.find_spec("sentencepiece"):
            way_out = "It has only a tokenizer.model. Run pip install sentencepiece protobuf."
    return ValueError(f"{source.name!r} has no usable tokenizer. {way_out}")


def _without_marks(template: Any) -> Any:
    """Removes the byte-order mark from a chat template, or from each in a dict of them.

    transformers keeps the mark of a template's file, and the model would see it.
    """
    if isinstance(template, dict):
        return {name: _without_marks(text) for name, text in template.items()}
    return template and template.removeprefix("\ufeff")


def needs_tokenizer(what: str, name: str, way_out: str) -> VLLMValidationError:
    """Returns the error for a feature that cannot work with `skip_tokenizer_init`."""
    message = f"{what} needs a tokenizer. {way_out}, or drop skip_tokenizer_init."
    in_json = f"{what} needs a tokenizer, and this engine has none. Use token ids."
    return VLLMValidationError(message, parameter=name, in_json=in_json)


def template_text(tokenizer: Any, template: str | None) -> str | None:
    """Returns the `chat_template` to pass to transformers, or None for the tokenizer's own.

    `template` is Jinja text, a file of it, or the name of one of the tokenizer's templates.
    """
    own = tokenizer.chat_template
    if template is None:
        if not own:
            message = "The tokenizer has no chat template. Pass chat_template=, or use generate()."
            in_json = "This model has no chat template, so it takes a 'prompt' and no 'messages'."
            raise VLLMValidationError(message, parameter="chat_template", in_json=in_json)
        return None
    if os.path.isfile(template):
        return Path(template).read_text(encoding="utf-8-sig")
    if "{" not in str(template) and not (isinstance(own, Mapping) and template in own):
        raise invalid("chat_template", template, "be a Jinja template or a file that exists")
    return template.removeprefix("\ufeff")
