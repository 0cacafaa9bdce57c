"""Shows progress bars in a terminal or a notebook."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from jaxllm.outputs import RequestOutput

BarOption = bool | Callable[..., Any]  # vLLM's `use_tqdm`: a switch, or a factory of bars.
_SECONDS_BETWEEN_RATES = 0.25
_SECONDS_UNSEEN = 2


def open_bar(option: BarOption, total: int, description: str, done: int = 0, **more: Any) -> Any:
    """Returns a tqdm bar, disabled if `option` is false, or the bar that `option` makes."""
    if callable(option):
        return option(total=total, desc=description, dynamic_ncols=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A notebook without ipywidgets gets the text bar.
        from tqdm.auto import tqdm
    return tqdm(
        total=total, initial=done, desc=description, dynamic_ncols=True, disable=not option, **more
    )


def late_bar(shown: bool, total: int, description: str) -> Any:
    """Returns a bar that appears only if the work takes a while, and leaves no line behind."""
    return open_bar(shown, total, description, delay=_SECONDS_UNSEEN, leave=False)


class Progress:
    """Counts finished prompts, and shows token rates even while none has finished."""

    def __init__(self, bar: Any, generated_before: int, compiling: Callable[[], int]) -> None:
        """Starts the clock. `compiling` returns how many programs threads have yet to compile."""
        self._bar, self._generated_before = bar, generated_before
        self._started = self._shown = time.perf_counter()
        self._prompt_tokens, self._compiling = 0, compiling
        if compiling():  # The first step may have to wait.
            self._show()

    def update(self, finished: list[RequestOutput], generated: int, *, last: bool) -> None:
        """Counts newly finished outputs. `generated` is the engine's total of sampled tokens."""
        if finished:
            self._prompt_tokens += sum(len(output.prompt_token_ids) for output in finished)
            self._bar.update(len(finished))
        now = time.perf_counter()
        if last or now - self._shown > _SECONDS_BETWEEN_RATES:
            self._shown, elapsed = now, now - self._started
            read, written = self._prompt_tokens, generated - self._generated_before
            rates = f"input: {read / elapsed:,.0f} toks/s, output: {written / elapsed:,.0f} toks/s"
            self._show(rates)

    def _show(self, *notes: str) -> None:
        left = self._compiling()
        self._bar.set_postfix_str(", ".join([*notes, *[f"compiling {left} more"] * bool(left)]))
