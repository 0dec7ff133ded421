"""Opening the library of kept prompts for one model, which may have to be refused."""

import warnings

from .._base.files import StrPath
from .._base.options import REUSE_DEVICE
from .._hf.contents import Contents
from .._hf.states import state_names
from .._reuse.library import Library


def open_library(
    kind: Contents,
    reuse_ram: int | str = "4g",
    reuse_device: int | str = REUSE_DEVICE,
    reuse_dir: StrPath | None = None,
    reuse_disk: int | str = "32g",
) -> Library:
    """`kind` is the contents of any StreamingCache with the right model and options."""
    limits = reuse_ram, reuse_device, reuse_dir, reuse_disk
    library = Library(kind.origin.model, kind.options, *limits)
    if reason := kind.traits.why_not_in_chunks:
        warnings.warn(f"every prompt will be read afresh and in one call: {reason}", stacklevel=3)
    elif library.keeps and not kind.can_resume:
        for layer in kind.layers:
            state_names(layer)  # refuses a kind of layer that it does not know
        warnings.warn(
            "this model's prompts cannot be reused: it keeps state outside its cache, or has no "
            "attention layer; pass reuse_ram=0 and no reuse_dir",
            stacklevel=3,
        )
    return library
