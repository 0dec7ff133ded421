"""Products of queries with a latent's keys, a slice of channels at a time.

`queries` points at each query's first channel, and `real` says which exist. A slice of them is read
again for each tile of keys, from the cache: whole, they would fill the registers.
"""

import triton
import triton.language as tl

from .codec import decode
from .common import GROUP
from .sketch import decode_sketch
from .softmax import narrow

SLICE = tl.constexpr(64)  # channels


@triton.jit
def add_slice(
    products: tl.tensor,
    queries: tl.tensor,
    stride: int,
    real: tl.tensor,
    keys: tl.tensor,
    start: int,
    L: tl.constexpr,
) -> tl.tensor:
    """Adds to [queries, cells] the products with `keys` [cells, SLICE], from channel `start` on."""
    channel = tl.arange(0, SLICE)[None, :] + start
    part = tl.load(queries[:, None] + channel * stride, real[:, None] & (channel < L.head_dim), 0.0)
    return tl.dot(part.to(keys.dtype), tl.trans(keys), products, input_precision="ieee")


@triton.jit
def row_products(
    queries: tl.tensor,
    stride: int,
    real: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    L: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    """`rows` points at each unquantised key."""
    products = tl.zeros((queries.shape[0], rows.shape[0]), tl.float32)
    for start in tl.range(0, L.width, SLICE, num_stages=1):
        channel = tl.arange(0, SLICE)[None, :] + start
        keys = tl.load(rows[:, None] + channel, valid[:, None] & (channel < L.width), 0.0)
        products = add_slice(products, queries, stride, real, keys.to(DOT), start, L)
    return products


@triton.jit
def page_products(
    queries: tl.tensor,
    stride: int,
    real: tl.tensor,
    pages: tl.tensor,
    cell: tl.tensor,
    headers: tl.tensor,
    valid: tl.tensor,
    L: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros((queries.shape[0], cell.shape[0]), tl.float32)
    for start in tl.range(0, L.width, SLICE, num_stages=1):
        keys = narrow(decode(pages, cell, headers, valid, start, L, False, SLICE), DOT)
        products = add_slice(products, queries, stride, real, keys, start, L)
    return products


@triton.jit
def sketch_products(
    queries: tl.tensor,
    stride: int,
    real: tl.tensor,
    sketch: tl.tensor,
    L: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros((queries.shape[0], GROUP), tl.float32)
    for start in tl.range(0, L.width, SLICE, num_stages=1):
        keys = narrow(decode_sketch(sketch, start, L), DOT)
        products = add_slice(products, queries, stride, real, keys, start, L)
    return products
