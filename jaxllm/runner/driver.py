"""Asks CUDA's driver for a card's free memory, which JAX's allocator does not know."""

import ctypes


def free_on_card(ordinal: int) -> int | None:
    """Returns the bytes of a card that no process holds, or None if the driver does not say."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns 0 on success. The primary context is the one that JAX has opened.
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return None
    failed = cuda.cuCtxPushCurrent_v2(context)
    if not failed:
        failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return None if failed else free.value
