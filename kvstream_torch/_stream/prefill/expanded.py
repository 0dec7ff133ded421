"""A latent layer's dense prefill, with keys and values made for a few heads at a time.

A query and a cell then meet in about 400 products, where the absorbed form needs 1,100. But every
cell is met, and every chunk expands the whole past again. So it pays early in a prompt.
"""

from torch import Tensor
from torch.nn.functional import pad

from ...kernels.buffers import Query
from ..latent import Expansion
from ..store import Store
from .fused import causal

_LATENT_BYTES = 2**28  # the most of a row that is held unquantised, as keys and as values
_HEAD_BYTES = 2**26  # of expanded keys and values at once


def pays(store: Store, query: Query, expansion: Expansion, cells: int, budget: int) -> bool:
    """Compares the products for one head. `cells` includes the chunk's own."""
    layout, (_, _, queries, size) = store.layout, query.q.shape
    if query.softcap or query.sinks is not None or not queries:
        return False
    if query.q.device.type not in ("cpu", "cuda"):
        return False
    matrices = sum(each[0].numel() for each in expansion)
    expanded = cells * (matrices + queries * 2 * max(size, expansion.to_values.shape[1]))
    met = min(cells, budget or cells)
    absorbed = queries * (matrices + met * (layout.width + layout.latent))
    return expanded <= absorbed and 2 * cells * layout.width * query.q.itemsize <= _LATENT_BYTES


def attend(query: Query, expansion: Expansion, keys: Tensor, finite: Tensor, out: Tensor) -> None:
    """`keys` are the stored ones, [1, cells, head_dim]. `finite` is the same without any NaN."""
    (heads, _, size), value_size = query.q[0].shape, out.shape[2]
    wide = max(size, value_size)  # the fused kernels want one size for queries, keys and values
    at_once = max(_HEAD_BYTES // (2 * keys.shape[1] * wide * keys.itemsize), 1)
    for first in range(0, heads, at_once):
        some = slice(first, first + at_once)
        parts = query.q[0, some], expansion.keys(keys[0], some), expansion.values(finite[0], some)
        q, k, v = (pad(x, (0, wide - x.shape[2])) if x.shape[2] < wide else x for x in parts)
        out[:, some] = causal(query.scale, q[:, None], k, v)[:, 0, :, :value_size].transpose(0, 1)
