"""The runner, sampling, and `enable`."""
