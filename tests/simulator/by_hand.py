"""Small kernels for the simulator's own tests, some of them wrong on purpose."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from tests.simulator.building import LIBRARY

# In the body, %data is the address of the array, and %mine that of the thread's row in it.
KERNEL = """.version 8.0
.target sm_75
.address_size 64
.func (.param .b32 result) twice_if_odd(.param .b32 number) {{
  .reg .b32 %r<3>;
  .reg .pred %p<2>;
  ld.param.b32 %r1, [number];
  st.param.b32 [result], %r1;
  and.b32 %r0, %r1, 1;
  setp.eq.u32 %p1, %r0, 0;
  @%p1 ret;
  shl.b32 %r1, %r1, 1;
  st.param.b32 [result], %r1;
  ret;
}}
.visible .entry by_hand(.param .u64 data) {{
  .reg .b32 %r<16>;
  .reg .b64 %data, %mine, %rd<4>;
  .reg .pred %p<4>;
  .shared .align 16 .b8 tile[512];
  ld.param.u64 %data, [data];
  mov.u32 %r0, %tid.x;
  mad.wide.u32 %mine, %r0, {row_bytes}, %data;
  {body}
  ret;
}}"""


def run_ptx(body: str, rows: NDArray[np.generic], shared_bytes: int = 0) -> NDArray[np.generic]:
    """Runs a block with a thread for each row, without JAX, and returns the rows afterwards."""
    driver = ctypes.CDLL(LIBRARY)
    module, kernel, data = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    rows, size = rows.copy(), ctypes.c_size_t(rows.nbytes)
    host = ctypes.c_void_p(rows.ctypes.data)
    ptx = KERNEL.format(row_bytes=rows[0].nbytes, body=body)

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"by_hand")
    call("cuMemAlloc_v2", ctypes.byref(data), size)
    call("cuMemcpyHtoD_v2", data, host, size)
    values = (ctypes.c_void_p * 1)(ctypes.addressof(data))
    call("cuLaunchKernel", kernel, 1, 1, 1, len(rows), 1, 1, shared_bytes, None, values, None)
    call("cuMemcpyDtoH_v2", host, data, size)
    call("cuMemFree_v2", data)
    return rows


def mosaic_copy(x: NDArray[np.float16], *, waits: int = 1, offset: int = 0) -> NDArray[np.float16]:
    """Copies 64 x 64 numbers through shared memory, and awaits that copy `waits` times."""
    # Processes that only run PTX start sooner without JAX.
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    has_tma = float(jax.devices()[0].compute_capability) >= 9

    def body(source: jax.Ref, target: jax.Ref, shared: jax.Ref, *barrier: jax.Ref) -> None:
        rows = pl.ds(jax.lax.axis_index("program") + offset, 64)
        mode = {} if has_tma else {"oob_mode": plgpu.OOBFillMode.PROMISE_IN_BOUNDS}
        plgpu.copy_gmem_to_smem(source.at[rows], shared, *barrier, **mode)
        for _ in range(waits):
            if has_tma:
                plgpu.barrier_wait(*barrier)
            else:
                plgpu.wait_gmem_to_smem(0)
        layout = plgpu.Layout.SMEM_GMEM_COPY(x.shape, x.dtype, swizzle=128)
        target[...] = plgpu.load(shared, layout=layout)

    tiled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    barriers = [plgpu.Barrier()] if has_tma else []
    kernel = plgpu.kernel(
        body,
        out_type=x,
        scratch_types=[plgpu.SMEM(x.shape, x.dtype, transforms=tiled), *barriers],
        grid=(1,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    return np.asarray(kernel(x))
