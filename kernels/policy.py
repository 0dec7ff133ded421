"""The eviction policies' shared constants. Every backend must round alike, so all are float32."""

CLOCK, LRFU, FORECAST = range(3)
POLICIES = {"clock": CLOCK, "lrfu": LRFU, "forecast": FORECAST}

LOOKUPS, MISSES, OVERFLOWS = range(3)  # columns of a pool's counters

# A scored slot's rank is its score's bits above 32 bits of recency, and the lowest is evicted.
# Slots unused for longer than this many lookups count as equally old.
RECENCY_SPAN = 2**31
IN_USE = 2**63 - 1  # the rank of a slot that the current call needs

# LRFU lets a hit's gain grow instead of decaying every score, which orders pages the same way.
# Past GAIN_LIMIT the gain and the scores shrink by that power of two, without rounding.
GAIN_LIMIT = 2.0**32
SCORE_FLOOR = 2.0**-80  # less becomes 0, so that no backend ever meets a subnormal

FORECAST_KEEP = 0.875  # the moving average's factor


def gain_growth(decay: float) -> float:
    """The gain's factor that stands for multiplying every score by `decay`."""
    return 1 / max(decay, 1 / GAIN_LIMIT)
