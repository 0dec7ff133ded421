"""How pages are chosen. All three backends read these definitions; torch is not needed."""

from typing import Any, NamedTuple

from .layout import FIRST, GROUP, Layout, round_up

MINIMUM = 2048  # cells of pages that the threshold never cuts into, or half of a smaller budget
THRESHOLD_PAGES = 2048  # beyond this many pages, the threshold falls as they grow

SHORTLIST_SHARE = 4  # one group in so many is shortlisted
SHORTEST_LIST = 64  # groups
SAMPLES = 8  # evenly spaced groups whose deviations stand for the context's
MAX_QUADS = 32  # in one integer sum; AVX2's int16 pairs hold no more, as 64 * 3 * 127 < 2^15
# The first pass takes a group's mass to be that of so many cells at its best logit, and of the
# others at its mean. That is exact for flat attention, and close for real heads.
BEST_CELLS = 4

# A weight's grade is its float32 exponent and three more bits: eight to an octave, 2^-30 to 4.
GRADES, GRADE_SHIFT, LOWEST_GRADE = 256, 20, (127 - 30) * 8
SPAN = 2048  # pages or groups that one program grades

# The priority sample. A page ranks by weight / draw, so one that is lighter than the cut is taken
# with chance weight / cut. It then counts cut / weight times, for its like that were left out.
# Stickiness changes those chances, so decoding uses another level in place of the cut: the one to
# which the chosen light pages must be raised for all the chosen to weigh as much as every page.
#
# The sketch's two bits put a key that stands out too low, so such a page is not left to chance:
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
    shortlist: int  # the fewest groups on a shortlist; 0 scans every group
    nearness: bool  # whether select must fill Call.nearness
    first_head: int = 0  # the model's number for our first KV head, which its draws follow


def make_rule(
    layout: Layout, budget: int, stickiness: float, threshold: float, nearness: bool
) -> Rule:
    # A latent's many heads would drown what a few of its channels say for one of them.
    shortlist = max(2 * budget // GROUP, SHORTEST_LIST) if budget and not layout.latent else 0
    least = min(budget // 2, MINIMUM) // layout.page
    floor = threshold * SAMPLED_FLOOR
    return Rule(budget, stickiness, threshold, floor, least, shortlist, nearness)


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


def listed_groups(shortlist: int, groups: int) -> int:
    """How many groups get the full scan. A first pass that spared under half would not pay."""
    listed = max(groups // SHORTLIST_SHARE, shortlist)
    return listed if 0 < 2 * shortlist < groups else groups


def first_pass_quads(width: int) -> int:
    """How many quads of neighbouring channels the first pass reads: half, in whole vectors."""
    return min(round_up(width // 8, 4), MAX_QUADS)
