import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvstream_torch import KVStream
from tests.helpers import FAST_BACKENDS, decode, filled, part, random_qkv, relative_error


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if torch.is_tensor(x)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.untyped_storage().data_ptr() not in given and tensor.dtype != torch.uint8:
                self.elements = max(self.elements, tensor.numel())
        return result


@pytest.mark.parametrize("extras", [{}, {"softcap": 20.0}])
def test_prefill_builds_no_tensor_of_queries_by_context(extras):
    qkv = random_qkv(6000, heads=1, members=1)
    with LargestTensor() as largest:
        decode(KVStream(1, 32), qkv, 3000, **extras)
    assert 0 < largest.elements <= 2 * 6000 * 32  # one layer's K and V


def test_a_decode_step_builds_neither_k_nor_v():
    qkv = random_qkv(6010, heads=1)
    stream = filled(qkv, 6000, budget=None)
    stream(*part(qkv, 6000, 6001))
    with LargestTensor() as largest:
        decode(stream, qkv)
    assert 0 < largest.elements < 6000


def test_growth_never_moves_a_page_or_a_sketch():
    stream = filled(random_qkv(1000), 1000)
    first = stream._layer.store.table[0, :10].clone()
    stream.append(*random_qkv(50_000)[1:])
    assert torch.equal(stream._layer.store.table[0, :10], first)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_one_layer_of_llama_8b_at_128k(backend):
    tokens = 2**17
    q, k, v = random_qkv(1024, heads=8, members=4, dim=128, dtype=torch.bfloat16, backend=backend)
    stream = KVStream(8, 128, resident=8192)
    for _ in range(tokens // 1024):
        stream.append(k, v)
    stream(*part((q, k, v), 0, 1))
    stats, values = stream.stats(), 2 * 8 * 128 * tokens
    beside_pool = stats.device_bytes - stream._layer.pool.data.nbytes
    assert 8 * beside_pool < 2 * values / 2  # bits for a key's element, with tables and scratch
    assert values <= stats.host_bytes <= 1.1 * values * (1 + 2 / 64)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_a_page_beyond_two_gib(backend):
    q, k, v = random_qkv(4096, heads=8, members=1, dim=256, dtype=torch.float16, backend=backend)
    stream = KVStream(8, 256, format="fp16", budget=256, resident=256)
    for _ in range(65):
        stream.append(k, v)
    k[:, :, 3000] = 2 * q[:, :, 0]
    stream.append(k, v)
    assert stream.stats().host_bytes > 2**31
    assert relative_error(stream(*part((q, k, v), 0, 1)), v[:, :, 3000:3001]) < 0.01
