"""Asks CUDA's driver about the memory of a card that lies outside JAX's allocator."""

import contextlib
import ctypes
from collections.abc import Iterator


def free_on_card(ordinal: int) -> int | None:
    """Returns the bytes of a card that no process holds, or None if the driver does not say."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _driver_for(ordinal) as cuda:
        failed = not cuda or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return None if failed else free.value


@contextlib.contextmanager
def withheld(ordinal: int, size: int) -> Iterator[None]:
    """Keeps so many bytes of a card from JAX's allocator for a while, if the card has them."""
    address = ctypes.c_uint64()
    with _driver_for(ordinal) as cuda:
        held = cuda and not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    try:
        yield
    finally:
        with _driver_for(ordinal) as cuda:
            if cuda and held:
                cuda.cuMemFree_v2(address)


@contextlib.contextmanager
def _driver_for(ordinal: int) -> Iterator[ctypes.CDLL | None]:
    """Yields the driver inside the context that JAX has opened on a card, or None if it cannot.

    Each of the driver's functions returns 0 on success.
    """
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with contextlib.ExitStack() as undo:
        try:
            cuda = ctypes.CDLL("libcuda.so.1")
        except OSError:
            cuda = None
        opened = cuda and not (
            cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        )
        if cuda and opened:
            undo.callback(cuda.cuDevicePrimaryCtxRelease_v2, device)
            if opened := not cuda.cuCtxPushCurrent_v2(context):
                undo.callback(cuda.cuCtxPopCurrent_v2, ctypes.byref(context))
        yield cuda if opened else None
