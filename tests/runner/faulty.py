"""Kernels that go wrong in each way. The child process that checks them imports this module."""

import dataclasses
import os
import signal
import time

import jax
import numpy as np

from pallas_kernels.attention.xla import XlaAttention
from pallas_kernels.experts.mma import GroupedMatmul
from pallas_kernels.lora.xla import XlaProduct


@dataclasses.dataclass(frozen=True)
class Faulty(XlaAttention):
    fault: str = "none"
    others: tuple[str, ...] = ()  # The faults of its variants.

    def variants(self):
        return [self, *(Faulty(self.spec, fault=fault) for fault in self.others)]

    def attend(self, q, *arrays, **named):
        if self.fault == "hangs":
            time.sleep(600)
        if self.fault == "aborts":
            os.write(2, b"LLVM ERROR: Cannot select\n")
            os.abort()
        if self.fault == "hangs when run":
            jax.debug.callback(lambda: time.sleep(600))
        if self.fault == "is stopped":
            os.kill(os.getpid(), signal.SIGTERM)
        if self.fault == "does not compile":
            raise RuntimeError("ptxas is unhappy")
        if self.fault == "lacks memory":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        tall = not self.spec.may_be_decode(len(q))
        if self.fault == "fails in large steps" and tall:
            raise RuntimeError("not aligned")
        factors = {"wrong": 1.1, "nan": np.nan, "wrong in prefill": 1.1 if tall else 1}
        return super().attend(q, *arrays, **named) * factors.get(self.fault, 1)


@dataclasses.dataclass(frozen=True)
class IdleCutoff:
    def __call__(self, logits, floor, *settings):
        return floor


class IdleProduct(XlaProduct):
    def add(self, y, *arguments, **options):
        return y


@dataclasses.dataclass(frozen=True)
class FirstExpertOnly(GroupedMatmul):
    def multiply(self, x, weights, routes, dtype, *gated):
        if gated:
            return super().multiply(x, weights, routes, dtype, *gated)
        return (x @ weights[: len(weights) // len(routes.ends)].T).astype(dtype)


class WithoutZeros(GroupedMatmul):
    def multiply(self, x, weights, routes, dtype, *gated):
        return x @ dataclasses.replace(weights, zeros=None).decoded().T
