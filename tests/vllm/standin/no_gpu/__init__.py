"""vLLM's CUDA wheel on a CPU. Its Triton kernels are interpreted, and its compiled code is unused.

The engine, the scheduler and the model runner are those that a GPU uses.
"""


def platform():
    return "no_gpu.device.NoGpu"


def install():
    from . import experts, interpreter, recurrent, vision

    for standin in (vision, interpreter, experts, recurrent):
        standin.install()
