"""Compiles the kernels with the system's compiler, keeps the library, and registers it with JAX."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib.version

SOURCE = Path(__file__).with_name("source")
KERNELS = (
    "add", "add_adapters", "allocate", "attend", "convolve", "cos_sin", "delta_rule", "gated",
    "matmul", "quantised_matmul", "rms_norm", "rotate_heads", "sample", "write_cache",
)  # fmt: skip

_COMPILERS = "c++", "g++", "clang++"
FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=default",
    "-ffp-contract=fast",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-tree-vectorize",  # The source is in vectors already, and the build is a fifth shorter.
    "-w",
)
THIS_PROCESSOR = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_SECONDS = 300


class BuildError(Exception):
    """Raised when the kernels cannot be built or loaded on this machine. The message says why."""


def compiler() -> list[str]:
    """Returns the command that the variable CXX holds, or else the system's compiler."""
    try:
        command = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX holds no command ({error})") from error
    if command:
        if not shutil.which(command[0]):
            raise BuildError(f"CXX names {command[0]!r}, which is not installed")
        return command
    if found := next(filter(shutil.which, _COMPILERS), None):
        return [found]
    raise BuildError("no C++ compiler is installed")


def load(cache: Path | None, flags: Sequence[str] = (THIS_PROCESSOR,)) -> ctypes.CDLL:
    """Returns the library, from the folder `cache` if it is there and whole, or else newly built.

    A file's name holds a hash of all that it was built from, then a hash of its content. Processes
    that build at once each rename a whole file into place, so they need no lock.
    """
    command = [*compiler(), *FLAGS, *flags]
    prefix = f"cpu-kernels-v1-{_identity(command)}-"
    for path in sorted(cache.glob(f"{prefix}*.so")) if cache else ():
        with contextlib.suppress(OSError):
            if path.name == _name(prefix, path):
                return _opened(path)
            path.unlink()  # Opening a damaged library could crash the process.
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "kernels.so")
            headers = "-I", jax.ffi.include_dir()
            _run(*command, *headers, "-shared", SOURCE / "kernels.cc", "-o", built)
            if cache:
                with contextlib.suppress(OSError):  # The folder may be read-only or full.
                    return _opened(_kept(built, cache / _name(prefix, built)))
            return _opened(built)
    except OSError as error:
        raise BuildError(str(error)) from error


def register(library: ctypes.CDLL, prefix: str = "jaxllm") -> None:
    """Makes each kernel a target of `jax.ffi.ffi_call`, named `prefix`_`kernel`."""
    for kernel in KERNELS:
        handler = jax.ffi.pycapsule(library[f"jaxllm_{kernel}"])
        jax.ffi.register_ffi_target(f"{prefix}_{kernel}", handler, platform="cpu")


def _identity(command: list[str]) -> str:
    """Hashes all that a build depends on: the command, the compiler, jaxlib and the source.

    The compiler's predefined macros name its version and the processor's features.
    """
    macros = sorted(_run(*command, "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCE.iterdir())]
    return _digest(repr((command, macros, jaxlib.version.__version__, sources)).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _name(prefix: str, library: Path) -> str:
    return f"{prefix}{_digest(library.read_bytes())}.so"


def _kept(built: Path, path: Path) -> Path:
    """Copies a built library to `path` atomically, and returns that path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        return Path(shutil.copy(built, folder)).replace(path)


def _opened(path: Path) -> ctypes.CDLL:
    """Opens a library, and raises if its self-check fails."""
    library = ctypes.CDLL(str(path.absolute()))
    if not library.jaxllm_self_check():
        raise BuildError("the compiled products disagree with plain arithmetic")
    return library


def _run(*command: str | Path) -> str:
    """Runs the compiler, and returns its output.

    It runs outside the terminal's process group, so that a Ctrl-C does not pass for a failed build.
    """
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} did not run: {error}") from error
    if result.returncode:
        said = " ".join(result.stderr.split())[:300] or f"status {result.returncode}"
        raise BuildError(f"{command[0]} failed: {said}")
    return result.stdout
