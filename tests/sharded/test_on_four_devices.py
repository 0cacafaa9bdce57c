"""JAX fixes its devices when it starts, so each of these files runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["four_devices.py", "replicas.py"])
def test_on_four_simulated_devices(name, which):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    tests = Path(__file__).with_name(name)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", which, tests]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:]
