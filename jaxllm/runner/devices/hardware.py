"""Chooses the defaults that suit a device: its dtype, its batch limits and its buckets."""

import dataclasses
import os
import sys
from pathlib import Path

import jax

SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# What a card keeps outside JAX's allocator: the code of programs and libraries, graphs and NCCL.
CARD_RESERVE = 2**30


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Describes a CUDA card or the CPU, and gives the engine's defaults for it."""

    capability: int | None = None  # CUDA compute capability, such as 90; None for the CPU.
    cores: int = 1  # A card's multiprocessors.
    name: str = "the CPU"
    native: bool = False  # The CPU runs the C++ kernels, which skip a bucket's padding.

    @classmethod
    def of(cls, device: jax.Device, *, native: bool = False) -> "Hardware":
        if device.platform == "cpu":
            return cls(native=native)
        if "cuda" not in device.client.platform_version.lower():
            raise RuntimeError(
                f"jaxllm runs on CUDA cards and CPUs, and JAX chose {device.device_kind}. "
                "Set JAX_PLATFORMS=cpu to use the CPU."
            )
        capability = int(device.compute_capability.replace(".", ""))
        return cls(capability, device.core_count, device.device_kind)

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def widens(self, dtype: str) -> bool:
        """Returns whether products of this type run as float32, on a copy of their matrix."""
        return dtype == "bfloat16" and (self.capability or 80) < 80

    def fast_dtype(self, stored: str | None) -> str:
        """Returns what dtype="auto" means for a checkpoint of dtype `stored`."""
        if self.capability is None:
            return "bfloat16" if _cpu_has_bfloat16() else "float32"
        # Before sm_80, bfloat16 products run as float32.
        return "float16" if self.capability < 80 or stored == "float16" else "bfloat16"

    @property
    def default_max_seqs(self) -> int:
        return 512 if (self.capability or 0) >= 90 else 256

    @property
    def default_token_budget(self) -> int:
        if self.capability is None:
            return 384  # No faster beyond, as activations leave the caches.
        return 8192 if self.capability >= 90 else 2048

    @property
    def invariant_batch(self) -> int:
        """Returns the default size of the one bucket that `batch_invariant` has."""
        return 256 if self.is_gpu else 64

    @property
    def cheap_padding(self) -> int:
        """Returns how many tokens of padding cost less than one more step.

        That is about as many as can be computed in the time it takes to read the weights. The
        native kernels skip padding, so they have no limit.
        """
        return 96 if self.is_gpu else sys.maxsize if self.native else 16

    @property
    def byte_cost(self) -> float:
        """Returns how many multiplications take as long as reading a byte of the weights."""
        return 64 if self.is_gpu else 3

    @property
    def step_overhead(self) -> float:
        """Returns how many multiplications take as long as the host's share of a small step."""
        return 5e10 if self.is_gpu else 4e7

    def buckets(self, largest: int, dtype: str) -> tuple[int, ...]:
        """Returns the token counts that steps are padded to, each of which gets a program.

        Small ones are far apart, because such steps wait for memory anyway.
        """
        if self.is_gpu:
            sizes = [16, 64, 128, 192, 256, 384, 512, 768, 1024]
        elif self.native:
            sizes = [4, 16, 64, 128, 384]
        else:
            # XLA's 16-bit products are three times slower with one row than with two.
            sizes = [1 if dtype == "float32" else 2, 8, 16, 32, 48, 64, 80, 96, 128, 192, 256, 384]
        while sizes[-1] < largest:
            sizes.append(2 * sizes[-1])
        return (*(size for size in sizes if size < largest), largest)


# Known cards, each with the GiB that are free once a CUDA context is open, rounded down.
CARDS = {
    "t4": (Hardware(75, 40, "Tesla T4"), 14.5),
    "l4": (Hardware(89, 58, "NVIDIA L4"), 21.9),
    "a100": (Hardware(80, 108, "NVIDIA A100 40GB"), 39.3),
    "a100-80gb": (Hardware(80, 108, "NVIDIA A100 80GB"), 79.1),
    "h100": (Hardware(90, 132, "NVIDIA H100 80GB"), 79.1),
    "b200": (Hardware(100, 148, "NVIDIA B200"), 178.3),
    "rtx-pro-6000": (Hardware(120, 188, "NVIDIA RTX PRO 6000"), 94.9),
    "rtx-5090": (Hardware(120, 170, "NVIDIA GeForce RTX 5090"), 31.3),
}


def allocator_share() -> float:
    """Returns how much of a card JAX's allocator may take."""
    if chosen := os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(SHARE_VARIABLE):
        return float(chosen)
    # From JAX 0.12.1, a pool that starts with 75% of the card may grow to all of it.
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    return 1.0 if preallocates and jax.__version_info__ >= (0, 12, 1) else 0.75


def card_offer(limit: int, pool: int, free: int) -> int:
    """Returns the bytes that JAX's allocator can really have, those in use included.

    `limit` is the allocator's own limit, `pool` is what it has taken from the card, and `free` is
    what no process holds.
    """
    return min(limit, pool + max(free - CARD_RESERVE, 0))


def idle_card_offer(size: int, share: float) -> int:
    """Returns `card_offer` for a card with `size` bytes free, before JAX has taken any."""
    return card_offer(int(size * share), 0, size)


def _cpu_has_bfloat16() -> bool:
    try:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
