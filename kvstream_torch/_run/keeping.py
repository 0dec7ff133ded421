"""Keeping what has been read, which only saves time later."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._base.ram import is_out_of_memory
from .._hf.contents import Contents
from .._hf.identity import ModelState
from .._reuse.library import Library


@contextmanager
def if_memory_allows(otherwise: str) -> Iterator[None]:
    """For work that no answer depends on. The answers are worth more."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        warnings.warn(f"memory is short, so {otherwise}: {error}", stacklevel=3)


def keep_cache(library: Library, contents: Contents, state: ModelState, regime: str) -> None:
    """Gives the library the sequences of a StreamingCache, as far as their ids describe them."""
    try:
        whole = contents.checked_length()
    except RuntimeError:  # a pass could not be undone
        return
    scope, length = library.scope(state, regime), contents.reusable(regime)
    if not scope or not length or (ids := contents.history.tokens(length)) is None:
        return
    real = contents.streamed[0].real()[:, :length].cpu() if contents.streamed else ids >= 0
    if not contents.needs_checkpoints:
        for own, is_real, snapshots in zip(ids, real, contents.snapshots(), strict=True):
            library.keep(scope, own[is_real].int().numpy(), snapshots)
    elif len(ids) == 1 and real.all() and length == whole:
        checkpoints = {length: contents.checkpoint()}
        library.keep(scope, ids[0].int().numpy(), contents.snapshots()[0], checkpoints)
