"""Compiles every Triton kernel for one GPU, with the launchers' own arguments; prints JSON.

Usage: python -m tests.programs.compile_kernels TARGET CASE...
It is a program because compiled and interpreted kernels cannot share a process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from benchmarks.absent_gpu import CompilingDriver, activate
from kvstream_torch import KVStream

CASES = {  # name: (dtype, head_dim, query heads per KV head, options)
    "default": (torch.bfloat16, 128, 4, {}),
    "q4": (torch.float16, 80, 3, {"format": "q4", "evict": "lrfu", "page": 4}),
    "fp8": (torch.float32, 64, 1, {"format": "fp8", "evict": "forecast", "selector": "minmax"}),
    "indices": (torch.bfloat16, 256, 8, {"format": "k8v4", "selector": None}),
    "fp16": (torch.float16, 96, 7, {"format": "fp16", "budget": None, "page": 64}),
    "bf16": (torch.float32, 128, 4, {"format": "bf16", "page": 32}),
    "wide": (torch.bfloat16, 256, 2, {}),
    "q4-128": (torch.bfloat16, 128, 8, {"format": "q4"}),
}


def describe(kernel):
    facts = {"shared": kernel.metadata.shared}
    if "cubin" not in kernel.asm:
        return facts | {"size": len(kernel.asm["hsaco"])}
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", cubin.name], text=True)
    return facts | {
        "size": len(kernel.asm["cubin"]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "byte_loads": len(re.findall(r"ld\.global\S*\.b8", ptx)),
        "tensor_cores": "mma" in ptx,
    }


def main(target, *cases):
    activate(CompilingDriver(target))
    run, report = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        report[case][self.__name__.lstrip("_")] = describe(kernel)
        return kernel

    JITFunction.run = compile_only
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args, stream: None
    for case in cases:
        report[case] = {}
        dtype, head_dim, members, options = CASES[case]
        stream = KVStream(2, head_dim, backend="triton", **options)
        k = torch.zeros(1, 2, 200, head_dim, dtype=dtype)
        stream.append(k, k)
        extra = {}
        if case == "indices":
            extra = {"indices": torch.zeros(1, 1, 9, dtype=torch.int32)}
        if case == "q4":
            extra = {"softcap": 30.0, "sinks": torch.zeros(6), "mask": torch.ones(1, 1).bool()}
        q = torch.zeros(1, 2 * members, 1, head_dim, dtype=dtype)
        stream(q, k[:, :, :1], k[:, :, :1], **extra)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
