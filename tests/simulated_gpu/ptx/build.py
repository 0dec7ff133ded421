"""Compiles the machine and its opcodes. They are kept in Triton's cache, which processes share."""

import ctypes
import hashlib
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import triton
from filelock import FileLock

from .opcodes import meaning

_HEADER = Path(__file__).with_name("machine.h")
_COMPILE = """c++ -std=c++17 -O2 -ftree-vectorize -march=native -ffp-contract=off -fwrapv
-fno-math-errno -fno-strict-aliasing -fvisibility-inlines-hidden -fPIC -w"""
_FUNCTION = 'extern "C" void {}(Warp &w, const Instruction &I, u32 lanes) {{ {}; }}\n'


@cache
def core():
    with _lock():
        if not (path := _folder() / "core.so").exists():
            _compile(_HEADER.with_suffix(".cpp").read_text(), path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def functions_of(opcodes):
    """The address of each opcode's function. Those that are new are compiled together."""
    core()
    bodies = [meaning(opcode).body for opcode in opcodes]
    paths = {body: _folder() / f"op_{_digest(body)}" for body in bodies}
    if not all(path.exists() for path in paths.values()):
        with _lock():
            if new := {body: path for body, path in paths.items() if not path.exists()}:
                source = "".join(_FUNCTION.format(path.name, body) for body, path in new.items())
                _compile(source, library := _folder() / f"{_digest(source)}.so")
                for path in new.values():
                    path.symlink_to(library.name)
    return np.array([_function(paths[body]) for body in bodies], np.uint64)


@cache
def _function(path):
    return ctypes.cast(getattr(ctypes.CDLL(str(path)), path.name), ctypes.c_void_p).value


@cache
def _folder():
    """For this machine's source and this processor. It holds the header, precompiled."""
    command = [*_COMPILE.split(), "-dM", "-E", "-xc++", "-"]
    features = sorted(subprocess.check_output(command, input="", text=True).splitlines())
    sources = [path.read_text() for path in (_HEADER, _HEADER.with_suffix(".cpp"))]
    folder = Path(triton.knobs.cache.dir, "ptx-" + _digest("".join([*sources, *features])))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _lock():
    return FileLock(_folder() / "lock")


def _compile(source, path):
    header, partial = _folder() / _HEADER.name, _folder() / "partial"
    if not (precompiled := header.with_suffix(".h.gch")).exists():
        header.write_text(_HEADER.read_text())
        subprocess.run([*_COMPILE.split(), "-xc++-header", header, "-o", partial], check=True)
        partial.rename(precompiled)
    command = [*_COMPILE.split(), "-shared", "-include", header, "-o", partial, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    partial.rename(path)


def _digest(text):
    return hashlib.sha1(text.encode()).hexdigest()[:16]
