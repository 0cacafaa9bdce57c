"""Chooses the attention backend, and has the card check it."""

import contextlib
import hashlib
import logging
from pathlib import Path

import jax
import numpy as np

import pallas_kernels.attention
from jaxllm.errors import invalid
from jaxllm.runner.hardware import Hardware
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from pallas_kernels.attention.xla import XlaAttention

logger = logging.getLogger(__name__)


def candidates(spec: AttentionSpec, hardware: Hardware) -> dict[str, PagedAttention]:
    """The backends that can serve `spec` here, by name. The first is the default."""
    found: dict[str, PagedAttention] = {}
    if (hardware.capability or 0) >= 80:
        from pallas_kernels.attention.triton import TritonAttention  # Pallas is slow to import.

        found["triton"] = TritonAttention(spec, cores=hardware.cores)
    if hardware.capability == 90:
        from pallas_kernels.attention.mosaic import MosaicAttention

        if not MosaicAttention.why_unsupported(spec):
            found["mosaic"] = MosaicAttention(spec, cores=hardware.cores)
    return found | {"xla": XlaAttention(spec, on_gpu=hardware.is_gpu)}


def choose_backend(
    name: str, spec: AttentionSpec, device: jax.Device, budget: int, verdicts: Path | None
) -> tuple[str, PagedAttention]:
    """Resolves `attention_backend`. A default kernel that fails its check gives way to XLA."""
    if name == "interpret":
        from pallas_kernels.attention.triton import TritonAttention

        return name, TritonAttention(spec, cores=1, interpret=True)
    found = candidates(spec, Hardware.of(device))
    if name != "auto" and name not in found:
        rule = f"be one of {['auto', *found]} for this model on {device.device_kind}"
        raise invalid("attention_backend", name, rule)
    chosen = next(iter(found)) if name == "auto" else name
    if chosen != "xla" and (fault := find_fault(found[chosen], device, budget, verdicts)):
        problem = f"The {chosen} attention kernel failed its check on {device.device_kind}: {fault}"
        if name != "auto":
            raise RuntimeError(f"{problem}. Pass attention_backend='xla'.")
        logger.warning("%s. Using the slower XLA path.", problem)
        chosen = "xla"
    return chosen, found[chosen]


def find_fault(
    backend: PagedAttention, device: jax.Device, budget: int, verdicts: Path | None
) -> str | None:
    """Compares the backend with the reference. A pass is remembered in the folder `verdicts`."""
    sources = sorted(Path(pallas_kernels.attention.__file__).parent.glob("*.py"))
    identity = repr(
        (backend, budget, device.device_kind, device.client.platform_version, jax.__version__)
    )
    digest = hashlib.sha256(identity.encode() + b"".join(path.read_bytes() for path in sources))
    passed = verdicts and verdicts / f"attention-passed-v1-{digest.hexdigest()}"
    if passed and passed.exists():
        return None
    spec = backend.spec
    seqs = [(11, 300), (1, 700), (1, 1), (3, 3)][: spec.max_seqs]
    try:
        # The smallest and the largest bucket use different tiles.
        errors = [
            Case.random(spec, seqs, n).error(backend) for n in {16, max(min(budget, 2048), 16)}
        ]
    except Exception as error:  # Whatever a compiler raises.
        return str(error)[:500]
    if not np.max(errors) < TOLERANCE[spec.dtype]:
        return f"its relative error is {np.max(errors):.2g}"
    if passed:
        with contextlib.suppress(OSError):
            passed.touch()
    return None
