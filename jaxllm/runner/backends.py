"""Chooses the kernels that an engine runs: attention, the cut-off and the adapters' product.

Each is chosen and checked by itself, so one that is absent or wrong costs only its own speed.
"""

import dataclasses
import functools
import importlib
import logging
from pathlib import Path

import jax

from jaxllm.errors import invalid
from jaxllm.runner import trial
from jaxllm.runner.hardware import Hardware
from jaxllm.sampling.sampler import Cutoff
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.lora import GroupedProduct, reference
from pallas_kernels.lora.native import NativeProduct
from pallas_kernels.lora.xla import XlaProduct

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    attention: PagedAttention


@functools.cache
def has_triton() -> bool:
    """Returns whether Pallas has its Triton backend, which JAX 0.12.2 removed."""
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return False
    return True


def _uses_triton(name: str, hardware: Hardware) -> bool:
    """Returns whether Triton kernels may serve an engine with this `attention_backend`."""
    suits = name == "interpret" or (name != "xla" and (hardware.capability or 0) >= 80)
    return suits and has_triton()  # Pallas is slow to import, so that test comes last.


def candidates(spec: AttentionSpec, hardware: Hardware, mosaic: bool = True) -> dict[str, Backend]:
    """The backends that can serve `spec` here, by name. The first is the default.

    Without `mosaic`, which is never the default, its slow import is spared.
    """
    found = [Backend("native", NativeAttention(spec))] if hardware.native else []
    if _uses_triton("auto", hardware):
        from pallas_kernels.attention.triton import TritonAttention

        found.append(Backend("triton", TritonAttention(spec, hardware.cores)))
    found.append(Backend("xla", xla_attention(spec, hardware.is_gpu)))
    if mosaic and hardware.capability == 90:
        from pallas_kernels.attention.mosaic import MosaicAttention

        if not MosaicAttention.why_unsupported(spec):
            found.append(Backend("mosaic", MosaicAttention(spec, hardware.cores)))
    return {backend.name: backend for backend in found}


def interpreted(spec: AttentionSpec) -> Backend:
    from pallas_kernels.attention.triton import TritonAttention

    return Backend("interpret", TritonAttention(spec, cores=1, interpret=True))


def choose_backend(
    name: str,
    spec: AttentionSpec,
    device: jax.Device,
    budget: int,
    verdicts: Path | None,
    *,
    native: bool = False,
) -> Backend:
    """Resolves `attention_backend`. A default kernel that fails its trial gives way to XLA."""
    if name == "interpret" and has_triton():
        return interpreted(spec)
    found = candidates(spec, Hardware.of(device, native=native), mosaic=name not in ("auto", "xla"))
    if name != "auto" and name not in found:
        where = f"{device.device_kind} with JAX {jax.__version__}"
        rule = f"be one of {['auto', *found]} for this model on {where}"
        raise invalid("attention_backend", name, rule)
    backend = next(iter(found.values())) if name == "auto" else found[name]
    if backend.name in ("xla", "native"):
        return backend
    try:
        tuned = trial.tuned_and_checked(backend.attention, device, budget, verdicts)
    except Exception as error:  # Whatever a compiler raises.
        problem = f"The {backend.name} kernels failed their check on {device.device_kind}"
        if name != "auto":
            raise RuntimeError(f"{problem}. Pass attention_backend='xla'.") from error
        logger.warning("%s: %.500s. Using the slower XLA path.", problem, error)
        return found["xla"]
    return dataclasses.replace(backend, attention=tuned)


def cutoff_for(name: str, hardware: Hardware) -> Cutoff:
    """Returns the top-k and top-p kernel for this `attention_backend`, or None for plain XLA."""
    if not _uses_triton(name, hardware):
        return None
    from pallas_kernels.cutoff.triton import TritonCutoff

    return TritonCutoff(interpret=name == "interpret")


def choose_cutoff(name: str, device: jax.Device, verdicts: Path | None) -> Cutoff:
    """On a card, a kernel that disagrees with NumPy gives way to XLA."""
    cutoff = cutoff_for(name, Hardware.of(device))
    if cutoff and name != "interpret":
        try:
            trial.check_cutoff(cutoff, device, verdicts)
        except Exception as error:  # Whatever a compiler raises.
            logger.warning("The sampler's kernel failed its check: %.500s. Using XLA.", error)
            return None
    return cutoff


def product_for(name: str, slots: int, hardware: Hardware) -> GroupedProduct:
    """Returns the adapters' kernel for this `attention_backend`."""
    if name == "native":
        return NativeProduct(slots)
    if not _uses_triton(name, hardware):
        return XlaProduct(slots, on_gpu=hardware.is_gpu)
    from pallas_kernels.lora.triton import TritonProduct

    return TritonProduct(slots, hardware.cores, interpret=name == "interpret")


def choose_product(
    name: str, slots: int, rank: int, dtype: str, device: jax.Device
) -> GroupedProduct:
    """On a card, a kernel that disagrees with NumPy gives way to XLA."""
    product = product_for(name, slots, Hardware.of(device))
    if isinstance(product, XlaProduct) or name in ("native", "interpret"):
        return product
    try:
        for tokens in (16, 1024):  # Their tiles differ.
            used = [-1, *[0] * (tokens // 2), *[slots - 1] * 3]
            with jax.default_device(device):
                error = reference.error(product, used, tokens, dtype, rank)
            if not error < reference.TOLERANCE[dtype]:
                raise ArithmeticError(f"it is off by {error:.2g}")
    except Exception as error:  # Whatever a compiler raises.
        logger.warning("The adapters' kernel failed its check: %.500s. Using XLA.", error)
        return product_for("xla", slots, Hardware.of(device))
    return product
