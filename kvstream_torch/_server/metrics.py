"""The engine's counters, in Prometheus' format."""

from collections.abc import Iterator
from operator import attrgetter

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._run.engine import Engine

_COUNTERS = {  # name: (the field of the engine's counters, meaning)
    "sequences": ("requests", "Sequences that have ended: one for each choice of a request"),
    "sequences_failed": ("failed", "Sequences that ended with an error"),
    "sequences_parked": ("parked", "Times that a sequence gave up its memory to others"),
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts"),
    "reused_tokens": ("reused_tokens", "Prompt tokens that were not read again"),
    "generated_tokens": ("generated_tokens", "Tokens in answers"),
    "drafted_tokens": ("drafted_tokens", "Tokens that were guessed, and checked in a pass"),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that became part of an answer"),
    "passes": ("passes", "Runs of the model"),
    "pool_lookups": ("cache.lookups", "Pages asked of the pools"),
    "pool_misses": ("cache.misses", "Pages that the pools lacked"),
    "pool_overflows": ("cache.overflows", "Missed pages that found no slot"),
    "pool_read_bytes": ("cache.bytes_read", "Bytes read from RAM for misses"),
}
_GAUGES = {
    "sequences_running": ("running", "Sequences that have a row"),
    "sequences_waiting": ("waiting", "Sequences that wait for a row or for memory"),
    "cache_ram_bytes": ("cache.host_bytes", "RAM that running sequences hold"),
    "cache_device_bytes": ("cache.device_bytes", "Device memory that the cache holds"),
    "reuse_ram_bytes": ("ram_bytes", "Kept prompts in RAM"),
    "reuse_disk_bytes": ("disk_bytes", "Kept prompts on disk"),
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        counters = self._engine.counters()
        for family, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (field, meaning) in table.items():
                yield family(f"kvstream_{name}", meaning, value=attrgetter(field)(counters))

    def text(self) -> bytes:
        return generate_latest(self)
