import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.release
def test_the_policy_gradient_example_learns_and_stops_compiling():
    script = Path(__file__).parents[2] / "examples/policy_gradient.py"
    lines = subprocess.check_output([sys.executable, script], text=True).splitlines()
    rewards, compiled = np.array([line.split()[2:5:2] for line in lines], float).T
    assert rewards[-5:].mean() > rewards[:3].mean() + 0.3
    assert compiled[0] and not compiled[2:].any()
