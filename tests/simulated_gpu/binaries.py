"""What a compiled kernel's binary shows of how it will run."""

import re
import subprocess
import tempfile
from functools import cache

import triton


@cache
def facts_of(kernel):
    """Sizes are in bytes. For AMD there is only the shared memory."""
    facts = {"shared": kernel.metadata.shared}
    if "cubin" not in kernel.asm:
        return facts
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage, ptx = subprocess.check_output(command, text=True), kernel.asm["ptx"]
    return facts | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "byte_loads": len(re.findall(r"ld\.global\S*\.b8", ptx)),
        "tensor_cores": "mma" in ptx,
        # A wait that leaves copies in flight: a later turn's loads overlap this one's products.
        "pipelined": bool(re.search(r"cp\.async\.wait_group\s+(0x)?[1-9]", ptx)),
    }
