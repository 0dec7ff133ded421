"""Compiles every Triton kernel for one GPU, with the launchers' own arguments; prints JSON.

Usage: python -m tests.programs.compile_kernels TARGET CASE...
A case with "+" after its name includes prefill. A later case lists only kernels that are new.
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
    "many-heads": (torch.bfloat16, 128, 16, {}),
    "many-heads-fp32": (torch.float32, 128, 16, {}),
    "many-heads-64": (torch.float16, 64, 16, {}),
    "fp16": (torch.float16, 96, 7, {"format": "fp16", "budget": None, "page": 64}),
    "bf16": (torch.float32, 128, 4, {"format": "bf16", "page": 32}),
    "wide": (torch.bfloat16, 256, 2, {}),
    "q4-128": (torch.bfloat16, 128, 8, {"format": "q4"}),
    "latent": (torch.bfloat16, 576, 128, {}),
    "latent-16": (torch.bfloat16, 576, 16, {}),
    "latent-q4": (torch.float16, 576, 20, {"format": "q4"}),
    "latent-indices": (torch.bfloat16, 576, 64, {"format": "fp8", "selector": None}),
}


def longest_loop(sass):
    """The instructions that one warp runs in a turn of it. Each is 16 bytes."""
    branches = re.findall(r"/\*(\w+)\*/.*\bBRA\b.* 0x(\w+) *;", sass)
    return max((int(at, 16) - int(to, 16)) // 16 + 1 for at, to in branches)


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
        # Disassembling them all would take long, and the tool no longer knows sm_61.
        if kernel.name in ("_scan", "_estimate") and kernel.metadata.target.arch >= 80:
            sass = subprocess.check_output([tool, "--dump-sass", cubin.name], text=True)
            facts["loop"] = longest_loop(sass)
    return facts | {
        "size": len(kernel.asm["cubin"]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "byte_loads": len(re.findall(r"ld\.global\S*\.b8", ptx)),
        "tensor_cores": "mma" in ptx,
        # A wait that leaves copies in flight: a later turn's loads overlap this one's products.
        "pipelined": bool(re.search(r"cp\.async\.wait_group\s+(0x)?[1-9]", ptx)),
    }


def exercise(case, prefills):
    """Calls of several lengths, strides and alignments, at several sizes of context."""
    dtype, head_dim, members, options = CASES[case]
    stream = KVStream(2, 1, backend="triton", **{"budget": 2048, "scan": "shortlist"} | options)
    latent = 512 if case.startswith("latent") else 0
    stream._adopt_shape(2, head_dim, latent)
    for past, (offset, step) in ((8400, (0, 1)), (1025, (1, 2))):
        k = torch.zeros(1, 2, past, head_dim, dtype=dtype)
        stream.append(k, k[..., : latent or None])
        for tokens in (*prefills, 1, 3, 16):
            wide = torch.zeros(1, 2 * members, tokens, step * head_dim, dtype=dtype)
            q, extra = wide[..., offset::step], {}
            if case.endswith("indices"):
                extra = {"indices": torch.zeros(1, tokens, 16 + offset, dtype=torch.int32)}
            if case == "q4":
                mask = torch.ones(1, tokens + offset).bool()[:, offset:]
                extra = {"softcap": 30.0, "sinks": torch.zeros(7)[offset:][:6], "mask": mask}
            stream(q, q[:, :2], q[:, :2, :, : latent or None], **extra)


def main(target, *cases):
    activate(CompilingDriver(target))
    run, report = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        report[case].setdefault(self.__name__.lstrip("_"), {})[kernel.hash] = kernel
        return kernel

    JITFunction.run = compile_only
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args, stream: None
    for case in cases:
        report[case] = {}
        exercise(case.rstrip("+"), (48, 129) if case.endswith("+") else ())
        for name, binaries in report[case].items():
            report[case][name] = describe([*binaries.values()][-1]) | {"binaries": len(binaries)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
