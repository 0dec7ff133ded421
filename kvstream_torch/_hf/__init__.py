"""The adapter for Hugging Face transformers."""
