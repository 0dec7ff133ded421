"""Prints the requirements of the installed vLLM, without torch and those that only CUDA needs."""

from importlib.metadata import requires

LEFT_OUT = (
    "apache-tvm-ffi fastsafetensors flashinfer humming instanttensor nvidia nvtx pynv quack "
    "tilelang tokenspeed torch"
)

for line in requires("vllm"):
    if not line.lower().startswith(tuple(LEFT_OUT.split())) and "extra ==" not in line:
        print(line)
