"""Runs a module or a script with `import vllm` resolving to jaxllm."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from jaxllm.compat import install


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxllm.compat", description=__doc__)
    parser.add_argument("target", metavar="MODULE_OR_SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to it")
    target = parser.parse_args(sys.argv[1:2]).target
    sys.argv = sys.argv[1:]
    install()
    if Path(target).is_file():
        sys.path[0] = str(Path(target).resolve().parent)  # `python script.py` does the same.
        runpy.run_path(target, run_name="__main__")
    elif not target.endswith(".py") and _is_module(target):
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        parser.error(f"{target!r} is neither a file nor a module that can be imported")


if __name__ == "__main__":
    main()
