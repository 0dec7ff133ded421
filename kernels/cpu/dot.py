"""Products of a tile of decoded cells with HEAD_BLOCK query heads at a time."""

from .compile import inline
from .simd import LANES, broadcast, load, multiply_add, store, total
from .vector_math import Array, zeros


@inline
def key_logits(q: Array, head: int, keys: Array, count: int, logits: Array, first: int) -> None:
    """logits[head + i, first + cell] = q[head + i] . keys[cell]"""
    for cell in range(count):
        a = b = c = d = zeros()
        for at in range(0, keys.shape[1], LANES):
            key = load(keys, (cell, at))
            a = multiply_add(key, load(q, (head, at)), a)
            b = multiply_add(key, load(q, (head + 1, at)), b)
            c = multiply_add(key, load(q, (head + 2, at)), c)
            d = multiply_add(key, load(q, (head + 3, at)), d)
        logits[head, first + cell], logits[head + 1, first + cell] = total(a), total(b)
        logits[head + 2, first + cell], logits[head + 3, first + cell] = total(c), total(d)


@inline
def add_values(weights: Array, head: int, values: Array, count: int, sums: Array) -> None:
    """sums[head + i] += weights[head + i] @ values"""
    for at in range(0, values.shape[1], LANES):
        a, b = load(sums, (head, at)), load(sums, (head + 1, at))
        c, d = load(sums, (head + 2, at)), load(sums, (head + 3, at))
        for cell in range(count):
            value = load(values, (cell, at))
            a = multiply_add(value, broadcast(weights, (head, cell)), a)
            b = multiply_add(value, broadcast(weights, (head + 1, cell)), b)
            c = multiply_add(value, broadcast(weights, (head + 2, cell)), c)
            d = multiply_add(value, broadcast(weights, (head + 3, cell)), d)
        store(sums, (head, at), a)
        store(sums, (head + 1, at), b)
        store(sums, (head + 2, at), c)
        store(sums, (head + 3, at), d)
