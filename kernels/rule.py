"""How pages are chosen. All three backends read these definitions; torch is not needed."""

from typing import Any, NamedTuple

from .layout import FIRST, GROUP, RUN, Layout

MINIMUM = 2048  # cells of pages that the threshold never cuts into, or half of a smaller budget
THRESHOLD_PAGES = 2048  # beyond this many pages, the threshold falls as they grow

# A weight's grade is its float32 exponent and three more bits: eight to an octave, 2^-30 to 4.
GRADES, GRADE_SHIFT, LOWEST_GRADE = 256, 20, (127 - 30) * 8
SPAN = 512  # pages that one program grades

# The priority sample. A page ranks by weight / draw, so one that is lighter than the cut is taken
# with chance weight / cut. It then counts cut / weight times, for its like that were left out.
# Stickiness changes those chances, so decoding uses another level in place of the cut: the one to
# which the chosen light pages must be raised for all the chosen to weigh as much as every page.
#
# A page that stands out may hold the answer, and the sketch errs, so it is not left to chance:
# above STANDOUT times an even share, its weight is emphasised in proportion, for rank and count.
STANDOUT = 8.0
DRAWS = 2**16  # the values that a draw can take
PAGE_STEP, HEAD_STEP = 40503, 27146  # the fractions of the golden ratio and of sqrt(2), in DRAWS
MAX_FACTOR = 1024.0  # the most times that a page counts
LEVEL_STEPS = 3  # of Newton's method, from the cut
SAMPLED_FLOOR = 3.0  # thresholds that a rank must reach; 6 took a fifth fewer cells, and lost facts

# The sketch errs in proportion to how widely a head's logits spread. They spread most in the heads
# that fetch facts, which seem to need few pages. So the floor is divided by its heads' mean doubt:
# (the deviation of a head's page scores / CALM_SPREAD)^8, between 1 and MAX_DOUBT.
CALM_SPREAD = 4.0  # in log2 units, as scores are
MAX_DOUBT = 1024.0
PROBES = 256  # evenly spaced pages whose scores stand for the context's


class Rule(NamedTuple):
    budget: int  # the most cells for one query; 0 for no limit
    stickiness: float
    threshold: float  # a share of attention; 0 fills the budget
    floor: float  # the same for a page's rank in decoding
    least: int  # pages that are taken whatever the threshold
    nearness: bool  # whether select must fill Call.nearness
    first_head: int = 0  # the model's number for our first KV head, which its draws follow


def make_rule(
    layout: Layout, budget: int, stickiness: float, threshold: float, nearness: bool
) -> Rule:
    least = min(budget // 2, MINIMUM) // layout.page
    floor = threshold * SAMPLED_FLOOR
    return Rule(budget, stickiness, threshold, floor, least, nearness)


def stretch_groups(layout: Layout) -> int:
    """The groups that one program scans."""
    return 4 if layout.latent else RUN


def draw(page: Any, head: Any) -> Any:
    """A page's fixed number in (0, 1], for ints or tensors of them. It is exact in float32, and
    an int32 may overflow on the way. Any run of pages has its draws evenly spread."""
    return ((((page + 1) * PAGE_STEP + head * HEAD_STEP) & (DRAWS - 1)) + 1) * (1 / DRAWS)


def emphasis_rate(pages: int, members: int) -> float:
    """A page's emphasis is max(1, weight * this). The weights of `members` heads are summed."""
    return pages / (members * STANDOUT)


def most_pages(budget: int, cells: int, groups: int, page: int) -> int:
    """What the budget leaves beside the window, for a query that sees `groups` sealed groups."""
    return (budget - cells + groups * GROUP) // page


def room_for_pages(budget: int, page: int) -> int:
    """The most that `most_pages` can be."""
    return (budget - FIRST - GROUP) // page


def share_floor(threshold: float, pages: int) -> float:
    """The share of attention that a page needs. All the pages below it hold at most
    THRESHOLD_PAGES * threshold between them, at any length and page size."""
    return threshold * min(1.0, THRESHOLD_PAGES / pages)
