"""Plain PyTorch kernels: the definition that the other backends are tested against."""
