"""`enable`, and the prompts that it keeps in RAM and on disk."""
