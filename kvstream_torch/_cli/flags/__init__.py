"""Every flag. This imports nothing heavy, so that --help answers at once."""
