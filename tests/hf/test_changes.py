"""A release of transformers may write a cache layer's tensors in ways that we do not know of."""

import pytest
import torch

from kvstream_torch._hf.changes import detached, put_back


class Layer:
    def __init__(self, **tensors):
        vars(self).update(tensors)


def test_an_unknown_tensor_is_copied_with_a_warning():
    layer = Layer(novel={0: torch.zeros(3)})
    with pytest.warns(UserWarning, match="'novel'"):
        undo = put_back(layer, detached(vars(layer)))
    layer.novel[0].add_(1)
    undo()
    assert not layer.novel[0].any()


def test_a_shared_tensor_that_is_written_in_place_is_an_error():
    layer = Layer(keys=torch.zeros(3))
    undo = put_back(layer, detached(vars(layer)))
    layer.keys.add_(1)
    with pytest.raises(RuntimeError, match="'keys' in place"):
        undo()
