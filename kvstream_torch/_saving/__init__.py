"""The file formats. They hold plain tensors, and import nothing of the core."""
