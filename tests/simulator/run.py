"""Runs a command with a simulated CUDA card, on which JAX's real CUDA plugin works.

    python tests/simulator/run.py t4|l4|a100|h100|b200|rtx-pro-6000 COMMAND...

The command must use the same Python environment as this script. The first run builds the
simulator. docs/simulator.md lists its variables, and what it can and cannot show.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)

from tests.simulator.building import LIBRARY, BuildError, build  # noqa: E402

CARDS = "t4", "l4", "a100", "h100"  # These share the tests that need only one card.
BLACKWELL = "b200", "rtx-pro-6000"
XLA_FLAGS = (
    # XLA must call the stand-in for ptxas.
    "--xla_gpu_enable_libnvptxcompiler=false",
    "--xla_gpu_enable_libnvjitlink=false",
    # Its precompiled sort has no PTX.
    "--xla_gpu_enable_cub_radix_sort=false",
    # Timings mean nothing here.
    "--xla_gpu_autotune_level=0",
)


def user_cache(given: Mapping[str, str]) -> Path:
    """Returns the user's own folder of caches, even in a process that is already simulated."""
    named = given.get("SIMULATOR_USER_CACHE") or given.get("XDG_CACHE_HOME")
    return Path(named or Path.home() / ".cache").absolute()


def environment(card: str, folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that put the installation in `folder` in the place of CUDA."""
    home = folder.parent

    def put_first(name: str, *paths: Path) -> str:
        # What an outer run.py added is dropped.
        others = (path for path in given.get(name, "").split(":") if f"{home}/" not in path)
        return ":".join(dict.fromkeys([*map(str, paths), *filter(None, others)]))

    # On a B200, XLA's own products would need tensor cores that the simulator lacks.
    own = ["--xla_gpu_enable_triton_gemm=false"] if card == "b200" else []
    # The last of two flags wins, so the caller's override these.
    theirs = (flag for flag in given.get("XLA_FLAGS", "").split() if f"{home}/" not in flag)
    flags = f"--xla_gpu_cuda_data_dir={folder}", *XLA_FLAGS, *own, *theirs
    # A program that skipped the real ptxas must not be reused by a run that wants its verdict.
    quick = given.get("SIMULATOR_QUICK", "") not in ("", "0")
    variables = {
        "SIMULATOR_CARD": card,
        "SIMULATOR_USER_CACHE": str(user_cache(given)),
        "LD_PRELOAD": put_first("LD_PRELOAD", folder / LIBRARY),
        "LD_LIBRARY_PATH": put_first("LD_LIBRARY_PATH", folder),
        "PATH": put_first("PATH", folder / "bin"),
        # The caller's paths come before the repository, so that they can choose another checkout.
        "PYTHONPATH": f"{put_first('PYTHONPATH', folder)}:{ROOT}",
        "CUDA_ROOT": str(folder),
        "XLA_FLAGS": " ".join(flags),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        # What is compiled here would crash a real card, so it must never reach a real cache.
        "XDG_CACHE_HOME": str(home / ("quick-cache" if quick else "cache")),
        "JAX_COMPILATION_CACHE_DIR": "",
        "HF_HOME": given.get("HF_HOME", str(user_cache(given) / "huggingface")),
    }
    return {name: value for name, value in {**given, **variables}.items() if value}


def main(arguments: list[str]) -> None:
    usage = f"Usage: python tests/simulator/run.py {'|'.join(CARDS + BLACKWELL)} COMMAND..."
    if not arguments or arguments[0] in ("-h", "--help"):
        sys.exit(__doc__)
    card, *command = arguments
    if card not in CARDS + BLACKWELL:
        sys.exit(f"There is no simulated card called {card!r}.\n{usage}")
    if not command:
        sys.exit(f"Give a command to run on the card, such as `python script.py`.\n{usage}")
    try:
        folder = build(user_cache(os.environ) / "jaxllm-simulator")
    except BuildError as error:
        sys.exit(str(error))
    try:
        os.execvpe(command[0], command, environment(card, folder, os.environ))
    except OSError as error:
        sys.exit(f"Cannot run {command[0]!r}: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1:])
