"""Options, files and memory: what every other folder may use."""
