"""What a model needs in order to run many sequences in one pass. Trial passes find it out."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.masking_utils import create_masks_for_generate

from ..._base.options import Options
from ..._base.ram import is_out_of_memory
from ..contents import Contents
from ..passes import Pass, Passes
from ..support import text_config
from .call import RowCall
from .layers import PackedLayer, shared_layer
from .ring import RingLayer
from .slab import SlabLayer

_MISFITS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError)  # of a trial


class Anatomy:
    """All that the engine knows of a model. It holds while the model keeps its config, its dtype
    and its devices."""

    def __init__(self, contents: Contents) -> None:
        """`contents` is that of an empty StreamingCache with the right model and options."""
        self.model, self.traits = contents.origin.model, contents.traits
        device = self.model.device  # of its inputs. Offloaded weights rest on the meta device
        self.device = torch.device("cpu") if device.type == "meta" else device
        self.options, self.resumes = contents.options, contents.can_resume
        # A stateful model has layers that cannot go back, and resumes only at checkpoints.
        self.stateful = not self.resumes or contents.needs_checkpoints
        # The states of rows that were read apart make a batch. An indexer's keys do not.
        self.joins = not any(hasattr(layer, "compressed_states") for layer in contents.layers)
        self.streams = bool(contents.streamed)
        self.selects = any(layer.options.limit for layer in contents.streamed)  # with no indexer
        self.packs = False  # chunks of prompts can lie beside other rows' tokens
        self.recurs = False  # a step changes its state in place
        self.why_turns: str | None = None  # why sequences cannot share a pass
        self.why_no_drafts: str | None = None
        self._passes = Passes(self.traits.model_type)
        try:
            self._try_sharing(contents)
        except _MISFITS as error:
            if is_out_of_memory(error):
                raise
            self.why_turns = self.why_no_drafts = str(error)

    def with_options(self, options: Options) -> "Anatomy":
        """For pools of another size."""
        other = copy(self)
        other.options = options
        return other

    def layers(self, rows: int, longest: int | None) -> "RowLayers":
        layers = RowLayers(self, self._passes, [copy(layer) for layer in self._tried.all])
        layers.allocate(rows, longest)
        return layers

    @torch.inference_mode()
    def _try_sharing(self, contents: Contents) -> None:
        if self.traits.rotary_changes:
            raise ValueError("its rotation depends on the length")
        if "position_ids" not in self.traits.arguments or not self.traits.cache_holds_all_state:
            raise ValueError("it counts positions itself")
        own = [shared_layer(*each, self._passes) for each in enumerate(contents.layers)]
        layers = self._tried = RowLayers(self, self._passes, own)
        ids = torch.ones(2, 3, dtype=torch.int64, device=self.device)
        positions = ids.cumsum(1) - 1
        layers.logits(ids[:1], RowCall(positions[:1], past=0))
        if not all(layer.shape for layer in layers.packed):
            raise ValueError("it does not use all of its layers")
        layers.allocate(2, longest=4)
        layers.logits(ids[:, :1], RowCall(positions[:, :1] + 8, slice(0, 2)))
        for slab in layers.slabs:
            slab.check_in_place()
        self.recurs = bool(layers.slabs)
        if not layers.stateful:
            self.packs = not self._misfit(ids[:1], RowCall(positions[:1] % 2))
        else:
            layers.allocate_records()
            draft = ids, RowCall(positions, slice(0, 2))
            self.why_no_drafts = self.traits.why_not_in_chunks or self._misfit(*draft)
            layers.allocate(0, longest=4)

    def _misfit(self, ids: Tensor, call: RowCall) -> str | None:
        try:
            self._tried.logits(ids, call)
        except _MISFITS as error:
            return str(error)
        return None


class RowLayers:
    """The cache that the model is given, by kind of layer."""

    def __init__(self, anatomy: Anatomy, passes: Passes, layers: list[Any]) -> None:
        self._model, self._traits, self._passes = anatomy.model, anatomy.traits, passes
        self.all, self._cache = layers, Cache(layers=layers)
        overlay = getattr(text_config(self._model), "use_bidirectional_attention", None)
        self._overlays_images = self._traits.takes_images and overlay == "vision"
        self.packed = [each for each in layers if isinstance(each, PackedLayer)]
        self.slabs = [each for each in layers if isinstance(each, SlabLayer)]
        self.stateful = {i: x for i, x in enumerate(layers) if isinstance(x, SlabLayer | RingLayer)}
        self._told = [x for x in layers if isinstance(x, PackedLayer | SlabLayer | RingLayer)]

    def allocate(self, rows: int, longest: int | None) -> None:
        for layer in self.stateful.values():
            layer.allocate(rows, longest)

    def allocate_records(self) -> None:
        for slab in self.slabs:
            slab.allocate_records()

    def logits(self, ids: Tensor, call: RowCall, wanted: Tensor | int | None = None) -> Tensor:
        """Calls the model on ids [rows, width]. Returns [rows * width, vocabulary], or only for a
        single row's `wanted` tokens: so many of the last, or those that are listed."""
        given = {self._traits.cache_keyword: self._cache, "use_cache": True, "return_dict": True}
        if wanted is not None and "logits_to_keep" in self._traits.arguments:
            given["logits_to_keep"], wanted = wanted, None
        try:
            self._passes.current = current = Pass(on_device=True)
            for layer in self._told:
                layer.begin(call)
            if self._overlays_images:
                given["attention_mask"] = self._text_masks(call)
            output = self._model(input_ids=ids, position_ids=call.positions, **given)
        finally:
            self._passes.current = None
        if current.unread:
            raise ValueError("it caches keys that its attention does not read")
        logits = output.logits.flatten(0, 1)
        if isinstance(wanted, int):
            return logits[-wanted:]
        return logits if wanted is None else logits[wanted.to(logits.device)]

    def _text_masks(self, call: RowCall) -> Any:
        """Left to itself, the model would spell out a mask that lets an image see itself."""
        like = call.positions.new_empty(*call.positions.shape, 0, dtype=self._model.dtype)
        config = text_config(self._model)
        return create_masks_for_generate(
            config, like, None, self._cache, position_ids=call.positions
        )
