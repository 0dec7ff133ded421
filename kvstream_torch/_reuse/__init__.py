"""The prompts that have been read, kept in RAM and on disk."""
