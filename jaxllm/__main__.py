"""Runs the `jaxllm` command as `python -m jaxllm`."""

import sys

from jaxllm.cli import main

sys.exit(main())
