"""The offline interface: many prompts in, their outputs back in order."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm._checks import is_integer
from jaxllm.engine import chat
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.completion import Request
from jaxllm.engine.intake import Submission
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.progress import BarOption, Progress, open_bar
from jaxllm.engine.restrictions import warn_of
from jaxllm.errors import VLLMValidationError
from jaxllm.inputs import PromptType
from jaxllm.lora.request import LoRARequest
from jaxllm.models.config import ModelConfig
from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["LLM"]


class LLM:
    """A model and its engine. `model` is a Hugging Face name or a folder of safetensors.

    The keywords are the fields of `EngineArgs`.
    """

    def __init__(self, model: str, **options: Any) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model, **options))
        self.request_counter = itertools.count()
        self._core = self.llm_engine._core

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(
            **{f.name: getattr(engine_args, f.name) for f in dataclasses.fields(engine_args)}
        )

    @property
    def model_config(self) -> ModelConfig:
        return self.llm_engine.model_config

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation_config.json."""
        return SamplingParams(**self._core.generation.sampling)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def warmup(self, use_tqdm: BarOption = True) -> None:
        """Compiles every program now. Otherwise each is compiled when it is first needed."""
        self._core.warmup(use_tqdm)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: BarOption = True,
        lora_request: Sequence[LoRARequest | None] | LoRARequest | None = None,
        priority: Sequence[int] | int | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
    ) -> list[RequestOutput]:
        """Returns an output for each prompt, in order.

        `sampling_params` and `priority` are one value, or one for each prompt. One bad prompt
        fails the call before anything runs. `prompt_token_ids` is an older spelling of `prompts`.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise TypeError("generate() takes either prompts or prompt_token_ids.")
        listed = _listed(prompt_token_ids if prompts is None else prompts)
        try:
            params = sampling_params
            if params is None:
                params = self.get_default_sampling_params()
            submissions = self._submissions(listed, params, lora_request, priority)
            kind = RequestOutputKind.FINAL_ONLY
            requests = self._core.intake.prepare(submissions, tokenization_kwargs, kind)
        except VLLMValidationError as error:
            if sampling_params is None and error.parameter in self._core.generation.sampling:
                hint = "It comes from generation_config.json: pass SamplingParams of your own."
                error.args = (f"{error} {hint}",)
            raise
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: chat.Conversation | Sequence[chat.Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: BarOption = True,
        lora_request: Sequence[LoRARequest | None] | LoRARequest | None = None,
        priority: Sequence[int] | int | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them, through the chat template."""
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        template = chat_template or self._core.args.chat_template
        tokenizer = self.get_tokenizer()
        return self.generate(
            chat.render(tokenizer, messages, template, chat_template_content_format, options),
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            # The template has written them.
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def _submissions(
        self, prompts: list[Any], params: Any, lora_request: Any, priority: Any
    ) -> list[Submission]:
        taken = self._core.active_ids()
        names = (name for name in map(str, self.request_counter) if name not in taken)
        columns = (
            prompts,
            _each("sampling_params", params, len(prompts)),
            _each("lora_request", lora_request, len(prompts)),
            _each("priority", 0 if priority is None else priority, len(prompts)),
        )
        return [Submission(next(names), *row) for row in zip(*columns, strict=True)]

    def _run(self, requests: list[Request], use_tqdm: BarOption) -> list[RequestOutput]:
        core, names = self._core, [request.request_id for request in requests]
        pending, results = set(names), {}
        try:
            core.add(requests)
            with open_bar(use_tqdm, len(names), "Processed prompts") as bar:
                progress = Progress(bar, core.generated_tokens)
                while pending:
                    outputs = core.step()
                    core.undelivered += [o for o in outputs if o.request_id not in pending]
                    finished = [o for o in outputs if o.request_id in pending]
                    for output in finished:
                        results[output.request_id] = output
                        pending.remove(output.request_id)
                    progress.update(finished, core.generated_tokens, last=not pending)
        finally:
            if pending:
                core.abort(pending)
            warn_of(core.outcomes)
        return [results[name] for name in names]


def _listed(prompts: Any) -> list[Any]:
    """Tells one prompt from many. A flat list of integers is one."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [listed] if listed and is_integer(listed[0]) else listed


def _each(name: str, value: Any, prompts: int) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value] * prompts
    values = list(value)
    if len(values) != prompts:
        message = f"{name} has {len(values)} entries for {prompts} prompts. Give one, or one each."
        raise VLLMValidationError(message, parameter=name, value=len(values))
    return values
