"""What suits a device: its dtype, its batch limits and its buckets."""

import dataclasses
from pathlib import Path

import jax


@dataclasses.dataclass(frozen=True)
class Hardware:
    capability: int | None = None  # A CUDA card's, such as 90; None for the CPU.
    cores: int = 1  # A card's multiprocessors.

    @classmethod
    def of(cls, device: jax.Device) -> "Hardware":
        if device.platform == "cpu":
            return cls()
        if "cuda" not in device.client.platform_version.lower():
            raise RuntimeError(
                f"jaxllm runs on CUDA cards and CPUs, and JAX chose {device.device_kind}. "
                "Set JAX_PLATFORMS=cpu to use the CPU."
            )
        return cls(int(device.compute_capability.replace(".", "")), device.core_count)

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def fast_dtype(self, stored: str | None) -> str:
        """What dtype="auto" means for a checkpoint of dtype `stored`."""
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
    def cheap_padding(self) -> int:
        """About as many tokens as can be computed in the time it takes to read the weights."""
        return 96 if self.is_gpu else 16

    def buckets(self, largest: int, dtype: str) -> tuple[int, ...]:
        """The sizes that get a program. Small ones are far apart: they wait for memory anyway."""
        if self.is_gpu:
            sizes = [16, 64, 128, 256, 384, 512, 768, 1024]
        else:
            # XLA's 16-bit products are three times slower with one row than with two.
            sizes = [1 if dtype == "float32" else 2, 8, 16, 32, 48, 64, 80, 96, 128, 192, 256, 384]
        while sizes[-1] < largest:
            sizes.append(2 * sizes[-1])
        return (*(size for size in sizes if size < largest), largest)


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _cpu_has_bfloat16() -> bool:
    try:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
