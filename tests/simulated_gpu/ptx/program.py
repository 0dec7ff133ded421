"""Reads a kernel's PTX, and launches it on `machine.h`."""

import ctypes
import re
from typing import NamedTuple

import numpy as np

from .build import core, functions_of
from .opcodes import meaning

_SPECIAL = ["_", "%tid.x", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz")]
_RACES = {1: "in shared memory", 2: "between warps", 4: "between blocks"}
_UNSET = 0xDEADBEEF_7FC0DEAD  # what a register holds before it is written
TALLY = np.dtype(
    [(name, "i8") for name in ("cycles", "barriers", "instructions", "bus_bytes")]
    + [("busy", "i8", 6)]
)


class Region(ctypes.Structure):
    """As in `machine.h`."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("start", "end", "data", "seen")),
        *((name, ctypes.c_int64) for name in ("latency", "in_ram", "bytes")),
        *((name, ctypes.c_uint64 * 2) for name in ("low", "high")),
    )


_FIND = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64)


class KernelFaultError(Exception):
    pass


class Result(NamedTuple):
    blocks: np.ndarray  # a TALLY for each
    profile: np.ndarray  # cycles that ended at each instruction, summed over the blocks


class Program:
    def __init__(self, ptx: str) -> None:
        head, body = ptx.split("\n{\n", 1)
        self.name = re.search(r"\.entry (\w+)", head)[1]
        self.parameters = re.findall(r"\.param \.(\w+) .*?(\w+),?$", head, re.M)
        names = [*_SPECIAL, *(name for _, name in self.parameters)]
        self.registers, self.labels = {name: at for at, name in enumerate(names)}, {}
        self.opcodes: dict[str, int] = {}
        self.lines, self.code, line = [], [], ""
        for text in body.split("\n}\n")[0].splitlines():
            text, _, comment = (part.strip() for part in text.partition("//"))
            if text.startswith(".loc"):
                line = " < ".join(re.findall(r"\w+\.py:\d+", comment)) or line
            elif text.endswith(":"):
                self.labels[text[:-1]] = len(self.code)
            else:
                for statement in text.split(";"):
                    if (statement := statement.lstrip("{} \t")) and statement[0] != ".":
                        self.code.append(self._decode(statement))
                        self.lines.append(line)
        self.code = np.array(self.code, np.int32)
        self.initial = np.array([self._value(name) % 2**64 for name in self.registers], np.uint64)
        self.functions = functions_of(self.opcodes)

    def _decode(self, statement: str) -> list[int]:
        negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+)\s+)?(\S+)(.*)", statement).groups()
        operands = []
        for text in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest):
            inner = re.findall(r"[^][{},+\s]+", text)
            operands.append([*inner, "0"][:2] if text[0] == "[" else inner)
        if opcode.startswith("mov") and (ways := max(map(len, operands))) > 1:
            opcode = f"{'unpack' if len(operands[0]) > 1 else 'pack'}.{opcode[4:]}.{ways}"
        if opcode[:4] in ("min.", "max.") and len(operands) == 4:
            opcode = f"{opcode[:3]}3{opcode[3:]}"
        body, timing, kind, writes = meaning(opcode)
        at = [self._register(name) for operand in operands for name in operand]
        if body.startswith("SET(0, bits") and f"R({len(at) - 1})" not in body:
            raise NotImplementedError(f"an operand would be ignored in {statement}")
        op = self.opcodes.setdefault(opcode, len(self.opcodes))
        head = op, kind, self._register(guard or "_"), bool(negated), *timing
        return [*head, len(operands[0]) if writes else 0, len(at), *at, *[0] * (16 - len(at))]

    def _register(self, name: str) -> int:
        return self.registers.setdefault(name, len(self.registers))

    def _value(self, name: str) -> int:
        if name[:2] in ("0f", "0d"):
            return int(name[2:], 16)
        if name[0] in "-0123456789":
            return int(name.rstrip("U"), 0)
        if name[0] == "%" and name not in _SPECIAL and not re.fullmatch(r"%[a-z]+\d+", name):
            raise NotImplementedError(name)
        return 0 if name == "global_smem" else self.labels.get(name, _UNSET)

    def launch(self, grid, warps, shared, arguments, find, order) -> Result:
        """`find(address)` gives the address of the `Region` that holds it, or None. `order` is 0
        to run blocks and warps forward, 1 for backward, and otherwise a seed to shuffle them."""
        initial = self.initial.copy()
        for (kind, name), value in zip(self.parameters, arguments, strict=True):
            value = int(np.float32(value).view(np.uint32)) if kind == "f32" else value
            if kind == "u32" and not -(2**31) <= value < 2**31:
                raise KernelFaultError(f"{name} is {value}, which int32 cannot hold")
            initial[self.registers[name]] = value % 2**64
        blocks, where = np.zeros(np.prod(grid), TALLY), np.zeros(1, np.int32)
        races, profile = np.zeros(len(self.code), np.int32), np.zeros(len(self.code), np.int64)
        given = self.code, self.functions, len(initial), initial, np.array(grid, np.int32), warps
        given += shared, _FIND(find), order, blocks, races, profile, where
        lowered = (x.ctypes if isinstance(x, np.ndarray) else x for x in given)
        if fault := core().launch(*lowered):
            raise KernelFaultError(f"{self.name}: {fault.decode()} at {self.describe(where[0])}")
        for at in np.flatnonzero(races):
            kinds = " and ".join(kind for bit, kind in _RACES.items() if races[at] & bit)
            raise KernelFaultError(f"{self.name}: a race {kinds} at {self.describe(at)}")
        return Result(blocks, profile)

    def describe(self, at: int) -> str:
        return f"{list(self.opcodes)[self.code[at, 0]]}, {self.lines[at]}"
