"""Launches one kernel through Triton's real launcher, and checks what the driver is given.

The simulated GPU takes that launcher's place, and so cannot show this.
"""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver

from kvstream_torch.kernels.triton.launch import entry
from tests.simulated_gpu.launches import Driver

TYPES = (*[ctypes.c_int64] * 4, ctypes.c_int32, ctypes.c_float)  # of the arguments that are passed

_IDLE = """cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet
cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString
cuModuleUnload cuPointerGetAttributes cuStreamIsCapturing"""

_LIBCUDA = """
void (*on_launch)(unsigned *grid, void **arguments);
int cuLaunchKernelEx(unsigned *config, void *function, void **arguments, void **extra) {
    if (on_launch) on_launch(config, arguments);
    return 0;
}
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuModuleGetFunction(long *function) { *function = 1; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuPointerGetAttribute(long *value, int which, long address) { *value = address; return 0; }
""" + "".join(f"int {name}(void) {{ return 0; }}\n" for name in _IDLE.split())


@contextmanager
def launching():
    """Builds a libcuda whose calls do nothing, and has Triton launch on it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
        subprocess.run(build, input=_LIBCUDA, text=True, check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = folder
        driver, simulated = CudaDriver(), Driver()
        for name in ("get_current_target", "get_current_device", "get_current_stream"):
            setattr(driver, name, getattr(simulated, name))
        triton.runtime.driver.set_active(driver)
        yield library


@contextmanager
def watching(libcuda, on_launch):
    """Shows `on_launch` each launch's grid, and the addresses of its arguments."""
    pointers = map(ctypes.POINTER, (ctypes.c_uint, ctypes.c_void_p))
    callback = ctypes.CFUNCTYPE(None, *pointers)(on_launch)
    hook = ctypes.c_void_p.in_dll(libcuda, "on_launch")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None


def _scale(
    source: tl.tensor,
    absent: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: int,
    factor: float,
    BLOCK: tl.constexpr,
):
    lane = tl.arange(0, BLOCK)
    values = tl.load(source + tl.program_id(0) * strides[0] + lane * strides[1], lane < count)
    tl.store(out + lane, values * factor, lane < count)


def main():
    launches = []

    def record(grid, arguments):
        values = [kind.from_address(arguments[at]).value for at, kind in enumerate(TYPES)]
        launches.append((*grid[:3], *values))

    with launching() as libcuda, watching(libcuda, record):
        kernel, data = entry(unaligned=["source"])(_scale), torch.zeros(64)
        for offset, strides, count in ((0, (16, 1), 1), (1, (1, 2**33), 16), (3, (0, -7), 5)):
            source = data[offset:]
            kernel[(3, 2)](source, None, data, strides, count, 0.25, BLOCK=16, num_warps=1)
            passed = source.data_ptr(), data.data_ptr(), *strides, count, 0.25
            assert launches.pop() == (3, 2, 1, *passed)
        assert len(kernel._binaries) == 1
        # What a binary does assume, it is chosen by.
        kernel[(1,)](data, None, data[1:], (1, 1), 1, 1.0, BLOCK=16, num_warps=1)
        kernel[(1,)](data.half(), None, data, (1, 1), 1, 1.0, BLOCK=16, num_warps=1)
        kernel[(1,)](data, None, data, (1, 1), 1, 1.0, BLOCK=32, num_warps=1)
        assert len({binary.hash for binary in kernel._binaries.values()}) == 4


if __name__ == "__main__":
    main()
