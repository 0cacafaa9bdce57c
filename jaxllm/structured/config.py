"""Defines an engine's settings for structured outputs, under vLLM's name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_switch, is_one_of
from jaxllm.errors import invalid, unsupported
from jaxllm.structured.replies.reasoning import PARSERS

_BACKENDS = ("auto", "llguidance", "guidance", "xgrammar", "outlines")


@dataclasses.dataclass(kw_only=True)
class StructuredOutputsConfig:
    """Holds an engine's settings for structured outputs.

    `disable_any_whitespace` and `disable_additional_properties` apply to every request. A named
    backend never falls back to another.
    """

    backend: str = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    disable_fallback: bool = False
    reasoning_parser: str = ""  # If set, constraints apply only after the model's thinking.
    enable_in_reasoning: bool = False  # If set, constraints apply to the thinking too.

    def __post_init__(self) -> None:
        self.backend = backend_name("backend", self.backend)
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            check_switch(name, getattr(self, name))
        check_switch("enable_in_reasoning", self.enable_in_reasoning)
        self.reasoning_parser = self.reasoning_parser or ""
        if not is_one_of(self.reasoning_parser, ("", *PARSERS)):
            way_out = f"It can be one of {PARSERS}."
            raise unsupported("reasoning_parser", self.reasoning_parser, way_out)


def backend_name(parameter: str, name: Any) -> str:
    """Validates a backend's name, and resolves the alias "guidance"."""
    if not is_one_of(name, _BACKENDS):
        raise invalid(parameter, name, f"be one of {_BACKENDS}")
    return "llguidance" if name == "guidance" else str(name)


def read_config(given: Any, old_backend: Any, parser: Any) -> StructuredOutputsConfig:
    """Joins `structured_outputs_config`, `guided_decoding_backend` and `reasoning_parser`."""
    if isinstance(given, StructuredOutputsConfig):
        given = dataclasses.asdict(given)
    if not isinstance(given, Mapping | None):
        raise invalid("structured_outputs_config", given, "be a dict or a StructuredOutputsConfig")
    known = [field.name for field in dataclasses.fields(StructuredOutputsConfig)]
    for key, value in (given or {}).items():
        if key not in known and value:
            raise unsupported(key, value, f"structured_outputs_config takes {', '.join(known)}.")
    config = StructuredOutputsConfig(**{k: v for k, v in (given or {}).items() if k in known})
    if (old := backend_name("guided_decoding_backend", old_backend)) != "auto":
        if config.backend not in ("auto", old):
            raise invalid("guided_decoding_backend", old_backend, "agree with the config's backend")
        config.backend = old
    if parser and config.reasoning_parser not in ("", parser):
        raise invalid("reasoning_parser", parser, "agree with the config's reasoning_parser")
    return dataclasses.replace(config, reasoning_parser=parser or config.reasoning_parser)
