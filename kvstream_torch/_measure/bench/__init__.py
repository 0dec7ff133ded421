"""Timing our cache beside its peers: a decode step, one layer of it, or the whole job."""
