"""Runs the PTX that Triton emits, on the CPU, a warp at a time."""
