"""KVStream and its parts."""
