"""Keeping a NaN or infinite value away from the queries that do not see its cell."""

from torch import Tensor


def move_faults_to_keys(k: Tensor, v: Tensor) -> None:
    """Zeroes each such value in place, and makes its key NaN. Both are [..., cells, channels].

    A mask hides a key whatever it holds. It only gives a value a weight of 0, and 0 * NaN is NaN.
    """
    k += (v * 0).sum(-1, keepdim=True)
    v.nan_to_num_(0, 0, 0)
