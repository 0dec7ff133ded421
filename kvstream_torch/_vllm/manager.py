"""How vLLM's scheduler counts the blocks of our layers. This runs in its engine's process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

_TOO_MANY = 2**40  # blocks. Asking for more than there are is how a manager says "not now"


class StreamingManager(FullAttentionManager):
    """vLLM's manager for full attention, with three more rules.

    - A request waits until one of our rows is free.
    - A request waits one step for a prefix that this step is about to write.
    - Beside layers that vLLM caches itself, ours have a pool of blocks to themselves. Each block
      of the common pool is a large piece of device memory, which we would not use.
    """

    @dataclass(frozen=True, slots=True)
    class Params(FullAttentionManager.Params):
        rows: int
        own_blocks: int | None  # None when there is only the common pool

    uses_slot_mapping = False
    zeroes_new_blocks = False
    supports_fine_grained_hash_lookup = False  # a hit inside a block would have vLLM copy it

    def __init__(self, group: KVCacheGroup, block_pool: BlockPool, **kwargs: Any) -> None:
        self.params = group.manager_config.params
        if self.params.own_blocks:
            block_pool = BlockPool(
                self.params.own_blocks,
                block_pool.enable_caching,
                block_pool.hash_block_size,
                num_hash_lookahead_tokens=block_pool.num_hash_lookahead_tokens,
            )
        super().__init__(group, block_pool, **kwargs)
        self._unwritten: set[int] = set()  # blocks that were hashed for the step being scheduled

    @classmethod
    def max_allocated_blocks_per_request(
        cls, config: ManagerConfig, block_size: int, dcp_sharded: bool, vllm_config: VllmConfig
    ) -> int:
        """Of the common pool."""
        blocks: int = super().max_allocated_blocks_per_request(
            config, block_size, dcp_sharded, vllm_config
        )
        if own := config.params.own_blocks:
            return 0 if blocks < own else _TOO_MANY
        return blocks

    @classmethod
    def find_longest_cache_hit(
        cls, *, kv_cache_group_ids: list[int], **kwargs: Any
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        """vLLM may split our layers into several groups, and asks the first for all. Their pools
        see the same calls, so they agree on every block's number."""
        first = kv_cache_group_ids[:1]
        (blocks,), tokens = super().find_longest_cache_hit(kv_cache_group_ids=first, **kwargs)
        return tuple(list(blocks) for _ in kv_cache_group_ids), tokens

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, hit: Sequence[KVCacheBlock], *args: Any, **more: Any
    ) -> int:
        """From the common pool."""
        if request_id not in self.req_to_blocks:
            if len(self.req_to_blocks) >= self.params.rows:
                return _TOO_MANY
            if any(block.block_id in self._unwritten for block in hit):
                return _TOO_MANY
        count: int = super().get_num_blocks_to_allocate(
            request_id, num_tokens, self._own(hit), *args, **more
        )
        if self.params.own_blocks:
            return 0 if count <= self.block_pool.get_num_free_blocks() else _TOO_MANY
        return count

    def add_local_computed_blocks(
        self, request_id: str, hit: Sequence[KVCacheBlock], *args: Any
    ) -> None:
        super().add_local_computed_blocks(request_id, self._own(hit), *args)

    def cache_blocks(self, request: Request, *args: Any, **kwargs: Any) -> None:
        name = request.request_id
        before = self.num_cached_block.get(name, 0)
        super().cache_blocks(request, *args, **kwargs)
        hashed = self.req_to_blocks.get(name, [])[before : self.num_cached_block.get(name, 0)]
        self._unwritten.update(block.block_id for block in hashed)

    def cache_blocks_on_free(self, request: Request) -> None:
        """A request of low priority can be preempted in the very step that scheduled it. The
        blocks that it would have filled are hashed by then, and must not be hit."""
        blocks = self.req_to_blocks.get(request.request_id, [])
        unfilled = blocks[request.num_computed_tokens // self.block_size :]
        self.block_pool.evict_blocks({block.block_id for block in unfilled if block.ref_cnt == 1})

    def new_step_starts(self) -> None:
        self._unwritten.clear()

    def _own(self, blocks: Sequence[KVCacheBlock]) -> list[KVCacheBlock]:
        return [self.block_pool.blocks[block.block_id] for block in blocks]
