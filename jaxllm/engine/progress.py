"""Progress bars, for a terminal or a notebook."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from jaxllm.outputs import RequestOutput

BarOption = bool | Callable[..., Any]  # vLLM's `use_tqdm`: a switch, or a factory of bars.
_SECONDS_BETWEEN_RATES = 0.25


def open_bar(option: BarOption, total: int, description: str, done: int = 0) -> Any:
    if callable(option):
        return option(total=total, desc=description, dynamic_ncols=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A notebook without ipywidgets gets the text bar.
        from tqdm.auto import tqdm
    return tqdm(total=total, initial=done, desc=description, dynamic_ncols=True, disable=not option)


class Progress:
    """Counts finished prompts, and shows token rates even while none has finished."""

    def __init__(self, bar: Any, generated_before: int) -> None:
        self._bar, self._generated_before = bar, generated_before
        self._started = self._shown = time.perf_counter()
        self._prompt_tokens = 0

    def update(self, finished: list[RequestOutput], generated: int, *, last: bool) -> None:
        if finished:
            self._prompt_tokens += sum(len(output.prompt_token_ids) for output in finished)
            self._bar.update(len(finished))
        now = time.perf_counter()
        if last or now - self._shown > _SECONDS_BETWEEN_RATES:
            self._shown, elapsed = now, now - self._started
            read, written = self._prompt_tokens, generated - self._generated_before
            rates = f"input: {read / elapsed:,.0f} toks/s, output: {written / elapsed:,.0f} toks/s"
            self._bar.set_postfix_str(rates)
