"""The pools' counters among the metrics of vLLM's server."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from vllm.v1.metrics.prometheus import get_prometheus_registry

_METRICS = {  # a key of `kvstream_stats`: its kind, name and help
    "lookups": (CounterMetricFamily, "pool_lookups", "Pages asked of the pools"),
    "misses": (CounterMetricFamily, "pool_misses", "Pages read from RAM"),
    "overflows": (CounterMetricFamily, "pool_overflows", "Misses that found no slot"),
    "bytes_read": (CounterMetricFamily, "pool_read_bytes", "Bytes that misses read from RAM"),
    "host_bytes": (GaugeMetricFamily, "cache_ram_bytes", "RAM that pages take"),
    "host_limit": (GaugeMetricFamily, "cache_ram_limit_bytes", "The most RAM that pages may take"),
    "device_bytes": (GaugeMetricFamily, "cache_device_bytes", "Device memory that the cache takes"),
    "capacity": (GaugeMetricFamily, "cache_capacity_tokens", "Tokens that the cache can hold"),
}


class VllmMetrics(Collector):
    """ASGI middleware, for vLLM's --middleware. It asks the workers when /metrics is fetched."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app
        self._ranks: list[dict[str, Any]] = []
        get_prometheus_registry().register(self)

    async def __call__(self, scope: dict[str, Any], receive: object, send: object) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            engine = scope["app"].state.engine_client
            if not engine.errored:
                self._ranks = await engine.collective_rpc("kvstream_stats")
        await self.app(scope, receive, send)

    def collect(self) -> Iterator[Metric]:
        for key, (kind, name, text) in _METRICS.items():
            family = kind(f"kvstream_{name}", text, labels=["rank"])
            for rank, stats in enumerate(self._ranks):
                family.add_metric([str(rank)], stats[key])
            yield family
