"""vLLM's entry point. Every process of any vLLM release imports this, so it is light."""

from importlib.metadata import version

RELEASE = "0.35"  # vLLM's interface for backends and caches changes with each release
BACKEND, LATENT_BACKEND = "KVSTREAM", "KVSTREAM_MLA"
_CLASSES = {BACKEND: "backend.StreamingBackend", LATENT_BACKEND: "latent.LatentBackend"}


def register(name: str = BACKEND) -> None:
    """Makes our backend's name known, and selects nothing."""
    if _is_supported():
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if name not in AttentionBackendEnum.__members__:
            register_backend(name, f"{__package__}.{_CLASSES[name]}")


def check_release() -> None:
    if not _is_supported():
        raise ValueError(
            f"kvstream works with vLLM {RELEASE}, and {version('vllm')} is installed; "
            f"run: pip install 'vllm=={RELEASE}.*'"
        )


def _is_supported() -> bool:
    return version("vllm").split(".")[:2] == RELEASE.split(".")
