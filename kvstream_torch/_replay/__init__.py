"""Offline replay of selection traces. It imports neither torch nor transformers."""
