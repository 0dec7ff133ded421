"""Setting an engine up for a model: its sizes, its limit on RAM and its library."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from .._base.files import StrPath
from .._base.options import Options
from .._base.ram import RamLimit
from .._hf.cache import StreamingCache
from .._hf.contents import Contents
from .._hf.identity import ModelState, unwrapped
from .._hf.rows.anatomy import Anatomy
from .._hf.states import state_names
from .._memory.choose import choose
from .._memory.cost import Job
from .._memory.warm_up import checked
from .._reuse.library import Library
from .engine import Engine

_DISK = "32g"

Size = int | str | None  # None is chosen from the memory at hand


class Opened(NamedTuple):
    engine: Engine
    job: Job  # its sizes, and their `summary`
    ram_limit: RamLimit  # holds for as long as this is kept

    def close(self) -> None:
        """Once the engine has stopped. It waits for the folder's writes."""
        self.engine.library.close()
        self.ram_limit.close()


def choose_job(model: Any, options: Mapping[str, Any], **sizes: Any) -> Job:
    """`options` are a cache's, as the user gave them. The `sizes` are those of `choose`."""
    given = {name: value for name, value in options.items() if name != "resident"}
    return choose(model, Options.parse(**given), resident=options.get("resident"), **sizes)


def open_engine(
    model: Any,
    job: Job,
    *,
    reuse_dir: StrPath | None = None,
    reuse_disk: Size = None,
    warm_up: bool = False,
    drafts: bool = True,
    **wishes: bool,
) -> Opened:
    """`warm_up` measures a pass, and lowers the job's sizes if they prove too large. The `wishes`
    are those of Engine."""
    model = unwrapped(model)
    state = ModelState(model)

    def start(job: Job) -> Engine:
        contents, sizes = StreamingCache(model, **asdict(job.options)).contents, job.sizes
        library = open_library(contents, job, reuse_dir, reuse_disk)
        shape = sizes.rows, sizes.context, sizes.chunk
        engine = Engine(
            Anatomy(contents), state, library, *shape, drafts=drafts and sizes.drafts, **wishes
        )
        if warm_up:
            engine.warm_up()
        return engine

    job, engine = checked(job, start, model.device) if warm_up else (job, start(job))
    return Opened(engine, job, RamLimit(job.sizes.ram))


def open_library(contents: Contents, job: Job, folder: StrPath | None, disk: Size) -> Library:
    """`contents` is that of any StreamingCache with the right model and options."""
    limits = job.sizes.reuse_ram, job.sizes.reuse_device, folder, _DISK if disk is None else disk
    library = Library(contents.origin.model, contents.options, *limits)
    if reason := contents.traits.why_not_in_chunks:
        warnings.warn(f"every prompt will be read afresh and in one call: {reason}", stacklevel=3)
    elif library.keeps and not contents.can_resume:
        for layer in contents.layers:
            state_names(layer)  # refuses a kind of layer that it does not know
        warnings.warn(
            "this model's prompts cannot be reused: it keeps state outside its cache, or has no "
            "attention layer",
            stacklevel=3,
        )
    return library
