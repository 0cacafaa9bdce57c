"""The first stage, which describes the machine that the other stages are measured against."""

import dataclasses
import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator

import jax

from benchmarks.card.report import Result
from benchmarks.timing import Ceilings
from jaxllm.runner.devices.free_memory import free_bytes
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kernels.backends import candidates, cutoff_for
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.delta_net import DeltaNet, DeltaNetSpec
from pallas_kernels.delta_net.tiled import TiledDeltaNet
from pallas_kernels.delta_net.xla import XlaDeltaNet
from pallas_kernels.experts.mma import GroupedMatmul

Measurement = Callable[..., Iterator[Result]]

# Key-value heads, group and head size.
HEADS = {"llama-3.1-8b": (8, 4, 128), "qwen2.5-0.5b": (2, 7, 64)}
# Layers that take other paths through the kernels. They get fewer cases. `--small` skips them.
SPECIAL_LAYERS = {
    "gpt-oss": AttentionSpec(8, 8, 64, 16, 512, "", 0.125, sinks=True),
    "gpt-oss window": AttentionSpec(8, 8, 64, 16, 512, "", 0.125, window=128, sinks=True),
    "gemma-4 full": AttentionSpec(2, 8, 512, 16, 512, "", 1.0),
    "glm-4.7-flash": AttentionSpec(1, 20, 576, 16, 512, "", 0.0625, latent_dim=512),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Holds what the first stage found about the device, and the run's settings."""

    hardware: Hardware
    dtype: str
    ceilings: Ceilings
    free: int  # Bytes.
    shape: str  # The model to run, as a key of `SHAPES`.
    small: bool

    @classmethod
    def of(cls, facts: Result) -> "Machine":
        """Builds a machine from the results of `describe`, merged with the run's settings."""
        return cls(
            hardware=Hardware(facts["capability"], facts["cores"], facts["device"]),
            dtype=facts["dtype"],
            ceilings=Ceilings(facts["gb_per_s"] * 1e9, facts["tflop_per_s"] * 1e12),
            free=int(facts["free_gib"] * 2**30),
            shape=facts["shape"],
            small=facts["small"],
        )


def attention_spec(shape: str, dtype: str) -> AttentionSpec:
    if shape in SPECIAL_LAYERS:
        return dataclasses.replace(SPECIAL_LAYERS[shape], dtype=dtype)
    heads, group, dim = HEADS[shape]
    return AttentionSpec(heads, group, dim, 16, 512, dtype, dim**-0.5)


def expert_kernel(hardware: Hardware, dtype: str) -> GroupedMatmul | None:
    product = GroupedMatmul(hardware.capability or 0, cores=hardware.cores)
    return product if product.supports(dtype) else None


def delta_nets(hardware: Hardware, *, small: bool = False) -> dict[str, DeltaNet]:
    """Returns the backends here for a recurrent layer of Qwen3.5-9B and of Nemotron 3 Nano 4B."""
    dim = 8 if small and not hardware.is_gpu else 128
    spec = DeltaNetSpec(*((1, 2) if small else (16, 32)), dim, dim, 4)
    mamba = DeltaNetSpec(*((1, 8) if small else (8, 96)), dim, min(dim, 80), 4, corrects=False)
    nets: dict[str, DeltaNet] = {}
    for ending, each in ("", spec), ("_mamba", mamba):
        nets[f"xla{ending}"] = XlaDeltaNet(each, 64, decode_tokens=64)
        if (capability := hardware.capability or 0) >= 75 and TiledDeltaNet.supports(each):
            nets[f"mosaic{ending}"] = TiledDeltaNet(
                each, 64, decode_tokens=64, capability=capability
            )
    return nets


def describe(*, small: bool) -> Iterator[Result]:
    """Yields the versions, the device, its memory, its peak rates and the kernels it can run."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax", "transformers")}
    yield {"python": platform.python_version(), **versions, "driver": _ask_driver("driver_version")}
    device = jax.devices()[0]
    hardware = Hardware.of(device)
    if not (hardware.is_gpu or small):
        raise SystemExit("JAX sees no card. Pass --small to try the benchmark on the CPU.")
    dtype, limit = hardware.fast_dtype(None), (device.memory_stats() or {}).get("bytes_limit", 0)
    yield {"device": hardware.name, "capability": hardware.capability, "cores": hardware.cores}
    yield {
        "bytes_limit_gib": limit / 2**30,
        "free_gib": (free_bytes([device]) or 0) / 2**30,
        "driver_total": _ask_driver("memory.total"),
        "driver_free": _ask_driver("memory.free"),
    }
    ceilings = Ceilings.measure(dtype, small=small)
    rates = {"gb_per_s": ceilings.bytes_per_s / 1e9, "tflop_per_s": ceilings.flops / 1e12}
    yield {"dtype": dtype, **rates}
    yield {"kernels": _kernels(hardware, dtype)}


def _kernels(hardware: Hardware, dtype: str) -> list[str]:
    """Names each kernel that an engine here could choose."""
    backends = candidates(attention_spec("llama-3.1-8b", dtype), hardware)
    names = [*(f"attention/{name}" for name in backends), "adapters/xla"]
    if expert_kernel(hardware, dtype):
        names += ["adapters/mosaic", "experts/mosaic", "quantised/mosaic"]
    names += [f"delta_net/{name}" for name in delta_nets(hardware)]
    return [*names, "cutoff/mosaic"] if cutoff_for("auto", hardware) else names


def _ask_driver(field: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
