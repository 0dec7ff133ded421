"""The archive, and what goes into it."""
