"""Selection traces. Only `dump` imports torch, so replay runs without it."""
