"""Allocates the pool. Attention reads only what was written, so its contents do not matter."""

import _thread
import ctypes
import functools
import queue

import jax
import jax.numpy as jnp

_TARGET = "jaxllm_uninitialised"
_METADATA_QUERY = 1
_FFI_VERSION = 0, 1


def empty_pool(pool: jax.ShapeDtypeStruct, device: jax.Device) -> jax.Array:
    if device.platform != "cpu":
        return jnp.zeros(pool.shape, pool.dtype, device=device)

    results: queue.SimpleQueue[jax.Array | Exception] = queue.SimpleQueue()

    def allocate() -> None:
        try:
            with jax.default_device(device):
                results.put(jax.device_put(_untouched(pool), device).block_until_ready())
        except Exception as error:
            results.put(error)

    # A Ctrl-C inside `_handle` would crash the process, and only the main thread gets one. The
    # locks of `threading` and of executors are written in Python, and would not survive it either.
    _thread.start_new_thread(allocate, ())
    if isinstance(result := results.get(), Exception):
        raise result
    return result


@functools.partial(jax.jit, static_argnums=0)
def _untouched(pool: jax.ShapeDtypeStruct) -> jax.Array:
    """The result of a foreign function that does nothing.

    Filling takes the CPU a second a gigabyte, and commits memory that a small job never uses.
    `lax.empty` fills, and JAX does not cache a program that has a Python callback.
    """
    _register()
    array: jax.Array = jax.ffi.ffi_call(_TARGET, pool)()
    return array


# The leading fields of the structures in XLA's `ffi/api/c_api.h`.
class _Metadata(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("version_size", ctypes.c_size_t),
        ("version_extension", ctypes.c_void_p),
        ("major", ctypes.c_int),
        ("minor", ctypes.c_int),
    )


class _Extension(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("kind", ctypes.c_int),
        ("next", ctypes.c_void_p),
        ("metadata", ctypes.POINTER(_Metadata)),
    )


class _CallFrame(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("extension", ctypes.POINTER(_Extension)))


def _handle(frame: "ctypes._Pointer[_CallFrame]") -> None:
    extension = frame.contents.extension
    if extension and extension.contents.kind == _METADATA_QUERY:
        metadata = extension.contents.metadata.contents
        metadata.major, metadata.minor = _FFI_VERSION


_handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(_CallFrame))(_handle)


@functools.cache
def _register() -> None:
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform="cpu")
