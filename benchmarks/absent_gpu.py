"""Triton's real compiler and launcher, on a machine with no GPU. No kernel runs."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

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


class CompilingDriver:
    """Enough to compile for a target such as sm_90 or gfx942."""

    def __init__(self, name: str) -> None:
        if name.startswith("sm_"):
            self.target = GPUTarget("cuda", int(name[3:]), 32)
        else:
            self.target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0


def activate(driver: object) -> None:
    """Call this before any kernel is imported."""
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.interpret = False  # Triton goes by the knob,
    os.environ["TRITON_INTERPRET"] = "1"  # and kvstream, to accept tensors in RAM, by the variable


@contextmanager
def launching() -> Iterator[ctypes.CDLL]:
    """Builds a libcuda whose calls do nothing, and has Triton launch on it as on an H100."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
        subprocess.run(build, input=_LIBCUDA, text=True, check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = folder
        driver, absent = CudaDriver(), CompilingDriver("sm_90")
        for name in ("get_current_target", "get_current_device", "get_current_stream"):
            setattr(driver, name, getattr(absent, name))
        activate(driver)
        yield library


@contextmanager
def watching(libcuda: ctypes.CDLL, on_launch: Callable[..., None]) -> Iterator[None]:
    """Shows `on_launch` each launch's grid, and the addresses of its arguments."""
    pointers = map(ctypes.POINTER, (ctypes.c_uint, ctypes.c_void_p))
    callback = ctypes.CFUNCTYPE(None, *pointers)(on_launch)
    hook = ctypes.c_void_p.in_dll(libcuda, "on_launch")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        hook.value = None
