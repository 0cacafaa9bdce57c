"""C++ kernels for the CPU, which XLA calls inside a jitted program and runs on its own threads.

`build.py` compiles `source/` on first use, and `calls.py` gives the kernels to JAX.
"""
