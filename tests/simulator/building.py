"""Builds the simulator into a folder that looks like an installation of CUDA."""

import fcntl
import hashlib
import importlib.util
import mmap
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).resolve().parent / "source"
LIBRARY = "libcudart.so.13"  # Preloaded under this name, it is found before NVIDIA's own.
ALIASES = (
    "libcuda.so.1",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libnvidia-ml.so.1",
)
EXPORTS = "{ global: cu*; __cuda*; nvml*; simulator_*; local: *; };"

FLAGS = (
    "-std=c++20",
    "-march=native",
    "-mprefer-vector-width=512",
    "-fPIC",
    "-fno-semantic-interposition",
    "-fno-strict-aliasing",
    "-frounding-math",  # Instructions choose their rounding modes.
    "-fno-trapping-math",
    "-fno-math-errno",
)
# These files run for every instruction or number. The others compile sooner with less optimising.
HOT = {
    "blackwell",
    "comparisons",
    "copies",
    "floats",
    "integers",
    "linear_algebra",
    "loads",
    "memory",
    "numbers",
    "synchronisation",
    "tensor_cores",
    "warp",
}

# This stands in for ptxas. If the real one accepts the PTX, that is passed on as the machine code.
PTXAS = """#!/bin/sh
for word in "$@"; do
  case "$last" in -o|--output-file) out="$word";; *) [ -f "$word" ] && source="$word";; esac
  last="$word"
done
[ -n "$out" ] && [ -n "$source" ] || exec {real} "$@"
[ "${{SIMULATOR_QUICK:-0}}" != 0 ] || {real} "$@" || exit
{{ cat "$source"; printf '\\0'; }} > "$out"
"""

# JAX imports this at its start. It would not try CUDA on a machine with no /dev/nvidia0.
PLUGIN = """def initialize():
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True
"""


class BuildError(Exception):
    """Says why the simulator cannot be built here."""


def build(home: Path) -> Path:
    """Returns the installation for these sources, this processor and this Python's CUDA wheels."""
    processor = _processor()
    cuda, plugin = _wheels()
    sources = [path.read_bytes() for path in sorted(SOURCE.iterdir())]
    wheels = f"{cuda} {plugin} {plugin.stat().st_size}"
    folder = home / _digest(processor, wheels, Path(__file__).read_bytes(), *sources)
    if folder.exists():
        return folder
    if not shutil.which("g++"):
        raise BuildError("The simulator needs g++ 12 or newer, and there is none on PATH.")
    (home / "objects").mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"Building the simulator in {home}", file=sys.stderr)
            # The folder gets its name last, so an interrupted build is never used.
            unfinished = home / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            _link(unfinished, home / "objects", cuda, plugin, processor)
            _furnish(unfinished, cuda)
            unfinished.rename(folder)
    return folder


def _digest(*parts: str | bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _processor() -> str:
    """Returns the processor's features, on which the machine code depends."""
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        with Path("/proc/cpuinfo").open() as lines:
            features = next(line for line in lines if line.startswith("flags"))
        if {"avx2", "fma", "f16c"} <= set(features.split()):
            return features
    raise BuildError("The simulator needs Linux on an x86-64 processor with AVX2.")


def _wheels() -> tuple[Path, Path]:
    """Returns the folder of CUDA's compiler and headers, and the library of JAX's CUDA plugin."""

    def find(package: str, name: str) -> Path:
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            if (path := Path(root, name)).exists():
                return path
        raise BuildError(
            f"The simulator needs the CUDA 13 wheels, and {sys.executable} lacks {package}/{name}."
            " Install them with: pip install -e '.[cross]'"
        )

    find("nvidia", "cu13/include/cuda.h")
    ptxas = find("nvidia", "cu13/bin/ptxas")
    return ptxas.parent.parent, find("jax_plugins", "xla_cuda13/xla_cuda_plugin.so")


def _compiler(*arguments: str | Path) -> str:
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BuildError(
            f"The simulator, which needs g++ 12 or newer, did not build:\n{done.stderr}"
        )
    return done.stdout


def _with_headers(source: Path) -> list[str]:
    """Returns the text of a file, and of each header of ours that it includes."""
    text = source.read_text()
    headers = re.findall(r'#include "(.+)"', text)
    return [text, *(part for name in headers for part in _with_headers(SOURCE / name))]


def _link(folder: Path, objects: Path, cuda: Path, plugin: Path, processor: str) -> None:
    """Makes the library. An object is compiled only if none has been made of the same text."""
    toolchain = _digest(processor, _compiler("--version"), (cuda / "include/cuda.h").read_bytes())

    def compile_unit(source: Path) -> Path:
        flags = *FLAGS, "-O3" if source.stem in HOT else "-O1"
        target = objects / f"{source.stem}-{_digest(toolchain, *flags, *_with_headers(source))}.o"
        if not target.exists():
            partial = folder / target.name
            _compiler(*flags, f"-I{cuda}/include", "-c", source, "-o", partial)
            partial.rename(target)
        return target

    (folder / "missing.s").write_text(_missing_functions(cuda, plugin))
    (folder / "exports").write_text(EXPORTS)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        units = list(pool.map(compile_unit, sorted(SOURCE.glob("*.cc"))))
    options = f"-Wl,-soname,{LIBRARY},--version-script={folder}/exports,-Bsymbolic,-z,noexecstack"
    _compiler("-shared", options, *units, folder / "missing.s", "-o", folder / LIBRARY)


def _missing_functions(cuda: Path, plugin: Path) -> str:
    """Returns assembly that defines every function weakly, as a fault that names the function.

    The linker prefers the definitions in the sources. A compiler would take seconds over so many.
    """
    header = (cuda / "include/cuda.h").read_text()
    versioned = dict(re.findall(r"#define (cu\w+) +(?:__CUDA_API_PT\w+\()?(cu\w+)", header))
    driver = {versioned.get(name, name) for name in re.findall(r"CUDAAPI (cu\w+)\(", header)}
    runtime = re.findall(
        r"CUDARTAPI (cuda\w+)\(", (cuda / "include/cuda_runtime_api.h").read_text()
    )
    # The wheels have no headers for cuBLAS and cuDNN, but the plugin holds the names it may load.
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        loaded = {name.decode() for name in re.findall(rb"cu(?:blas|dnn)[A-Z]\w+(?=\0)", data)}
    # Each library has its own number for "not supported".
    statuses = dict.fromkeys([*driver, *runtime], 801)
    statuses |= {name: 15 if name.startswith("cublas") else 3000 for name in loaded}
    return "".join(
        f""".section .rodata
.L{name}: .string "{name}"
.text
.weak {name}
.type {name}, @function
{name}:
  lea .L{name}(%rip), %rdi
  push %rax
  call simulator_lacks@PLT
  pop %rax
  mov ${status}, %eax
  ret
"""
        for name, status in sorted(statuses.items())
    )


def _furnish(folder: Path, cuda: Path) -> None:
    """Adds what XLA and JAX look for beside the library."""
    (folder / "jax_plugins").mkdir()
    (folder / "jax_plugins/simulator.py").write_text(PLUGIN)
    (folder / "bin").mkdir()
    (folder / "bin/ptxas").write_text(PTXAS.format(real=shlex.quote(str(cuda / "bin/ptxas"))))
    (folder / "bin/ptxas").chmod(0o755)
    (folder / "nvvm").symlink_to(cuda / "nvvm")
    for name in ALIASES:
        (folder / name).symlink_to(LIBRARY)
