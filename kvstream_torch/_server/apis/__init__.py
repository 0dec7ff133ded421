"""Each protocol's translation to the inner request, and its form of a reply."""
