"""On first use of a card and a shape: times a few tilings, and checks the fastest against NumPy."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from pallas_kernels.attention import PagedAttention, Queries
from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.cutoff import reference as cutoff_reference

logger = logging.getLogger(__name__)

_TIMED_POOL_BYTES = 2**28  # Several times a card's cache.
_CLEAR_WIN = 0.95  # A tiling displaces the default only beyond the noise of the timing.


def tuned_and_checked(
    attention: PagedAttention, device: jax.Device, budget: int, verdicts: Path | None
) -> PagedAttention:
    """Raises if the kernel is wrong. A pass is remembered in the folder `verdicts`."""
    variants = attention.variants()
    verdict = _verdict_file((variants, budget), device, verdicts)
    if verdict:
        with contextlib.suppress(OSError, ValueError, IndexError):
            return variants[int(verdict.read_text())]
    best = _fastest(variants, device) if variants[1:] else 0
    _check(variants[best], device, budget)
    _remember(verdict, best)
    return variants[best]


def check_cutoff(
    cutoff: Callable[..., jax.Array], device: jax.Device, verdicts: Path | None
) -> None:
    """Raises if the kernel is wrong. A pass is remembered in the folder `verdicts`."""
    verdict = _verdict_file(cutoff, device, verdicts)
    if not (verdict and verdict.exists()):
        with jax.default_device(device):
            error = cutoff_reference.CutoffCase.random(12, 20000).error(cutoff)
        _require("the cut-off of top-k and top-p", error, cutoff_reference.TOLERANCE)
        _remember(verdict, 0)


def _verdict_file(kernel: object, device: jax.Device, verdicts: Path | None) -> Path | None:
    identity = kernel, device.device_kind, device.client.platform_version
    return verdicts / f"kernels-v1-{_digest(identity)}" if verdicts else None


def _remember(verdict: Path | None, tiling: int) -> None:
    if verdict:
        with contextlib.suppress(OSError):
            verdict.write_text(str(tiling))


def _require(kernel: str, error: float, tolerance: float) -> None:
    if not error < tolerance:
        raise ArithmeticError(f"{kernel} is off by {error:.2g}")


def _digest(identity: object) -> str:
    """Changes with the kernels' source, and with JAX."""
    sources = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
    text = repr((identity, jax.__version__)).encode()
    return hashlib.sha256(text + b"".join(path.read_bytes() for path in sources)).hexdigest()


def _side_by_side(tasks: Sequence[Callable[[], object]], device: jax.Device) -> None:
    """Their time goes into compiling, which leaves the interpreter free."""

    def run(task: Callable[[], object]) -> None:
        with jax.default_device(device):
            task()

    with ThreadPoolExecutor(len(tasks)) as pool:
        list(pool.map(run, tasks))


def _fastest(variants: Sequence[PagedAttention], device: jax.Device) -> int:
    """The index of the variant that decodes a batch of uneven contexts soonest."""
    spec = variants[0].spec
    seqs = min(spec.max_seqs, 128)
    pages = max(_TIMED_POOL_BYTES // spec.page_bytes // seqs, 1)
    rows = np.arange(seqs, dtype=np.int32)
    positions = np.linspace(pages * spec.page_size - 1, pages * spec.page_size // 2, seqs)
    queries = Queries(rows, np.ones_like(rows), positions.astype(np.int32), rows)
    pool = variants[0].pool_type(seqs * pages)
    q, tables = jax.device_put(
        (
            np.ones((seqs, spec.kv_heads, spec.group, spec.head_dim), jnp.dtype(spec.dtype)),
            np.random.default_rng(0).permutation(seqs * pages).astype(np.int32).reshape(seqs, -1),
        ),
        device,
    )
    zeros = jnp.zeros(pool.shape, pool.dtype, device=device)

    def timer(variant: PagedAttention) -> Callable[[], float]:
        attend = jax.jit(variant.attend)
        work = jax.device_put(variant.list_work(queries, seqs), device)

        def seconds() -> float:
            begun = time.perf_counter()
            try:
                jax.block_until_ready([attend(q, zeros, tables, work) for _ in range(8)])
            except Exception:  # If all fail, the check of the default reports why.
                logger.debug("%s does not run.", variant, exc_info=True)
                return np.inf
            return time.perf_counter() - begun

        return seconds

    timers = [timer(variant) for variant in variants]
    _side_by_side(timers, device)
    times = np.min([[seconds() for seconds in timers] for _ in range(4)], axis=0)
    logger.debug("Seconds for each tiling: %s", times)
    times[0] *= _CLEAR_WIN
    return int(times.argmin())


def _check(attention: PagedAttention, device: jax.Device, budget: int) -> None:
    spec = attention.spec

    def check_attention(tokens: int) -> Callable[[], None]:
        seqs = [(11, 300), (1, 700), (1, 1), (3, 3)][: spec.max_seqs]
        case = attention_reference.Case.random(spec, seqs, tokens)
        tolerance = attention_reference.TOLERANCE[spec.dtype]
        return lambda: _require("attention", case.error(attention), tolerance)

    # The smallest and the largest bucket use different tiles.
    buckets = {16, max(min(budget, 2048), 16)}
    _side_by_side(list(map(check_attention, buckets)), device)
