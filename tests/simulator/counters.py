"""Reads what the simulated card has been asked to do."""

import ctypes
import os

from tests.simulator.building import LIBRARY


def counts() -> dict[str, int]:
    """Returns what the card has done in this process since the last call."""
    if "SIMULATOR_CARD" not in os.environ:
        raise RuntimeError("Only a process that tests/simulator/run.py started has counts.")
    read = ctypes.CDLL(LIBRARY).simulator_counts
    read.restype = ctypes.c_char_p
    lines = (line.split(" ", 1) for line in read().decode().splitlines())
    return {name: int(number) for number, name in lines}
