from setuptools import find_packages, setup

# transformers imports a PyPI package named `kernels`, so ours installs inside kvstream_torch.
# The symlink kvstream_torch/kernels gives an uninstalled checkout the same import path.
KERNELS = ["kvstream_torch.kernels"] + [
    f"kvstream_torch.kernels.{backend}" for backend in ("cpu", "reference", "triton")
]
SERVE = [
    "fastapi>=0.115",
    "llguidance>=1.9",
    "packaging",
    "prometheus-client>=0.20",
    "pydantic>=2.12",
    "regex",
    "transformers>=5.27",
    "uvicorn>=0.30",
]
GGUF = ["accelerate", "gguf>=0.17"]
PEERS = ["anthropic", "bitsandbytes", "openai", "peft", "torchao"]  # the tests use them
TOOLS = ["mypy", "pytest", "pytest-xdist", "ruff", "uv"]

with open("README.md", encoding="utf-8") as readme:
    long_description = readme.read()

setup(
    name="kvstream-torch",
    version="0.4.0",
    description="A KV cache that lives in RAM and streams its hot pages to the GPU",
    long_description=long_description,
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["kvstream_torch*"]) + KERNELS,
    package_dir={"kvstream_torch.kernels": "kernels"},
    package_data={"kvstream_torch": ["py.typed"]},
    install_requires=[
        "filelock>=3.12",
        "numba>=0.61",
        "numpy>=1.26",
        "safetensors>=0.5",
        "torch>=2.11",
        "tqdm>=4.60",
        "transformers>=5.17",
        "triton>=3.6; sys_platform == 'linux'",
    ],
    extras_require={
        "gguf": GGUF,
        "plot": ["matplotlib>=3.8"],
        "serve": SERVE,
        "vllm": ["vllm==0.35.*"],
        "dev": [*SERVE, *GGUF, *PEERS, "matplotlib>=3.8", *TOOLS],
    },
    entry_points={
        "console_scripts": ["kvstream = kvstream_torch._cli:main"],
        "vllm.general_plugins": ["kvstream = kvstream_torch._vllm.plugin:register"],
    },
)
