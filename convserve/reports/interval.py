"""How far an accuracy may be from the truth, given that the samples of one group succeed or fail together."""

import math
from collections.abc import Sequence

LEAST_CORRELATION = 0.01  # A few groups without a mistake do not prove that all groups are alike.
ASSUMED_CORRELATION = 0.1  # One group alone cannot show how much groups differ.
NORMAL_QUANTILE = 1.96


def accuracy_interval(accuracy: float, right: Sequence[int], sizes: Sequence[int]) -> tuple[float, float]:
    """Return the 95% interval, from how many samples of each group were right and how many it has.

    It is Wilson's interval for the number of independent samples that would be as informative, with Student's
    quantile for the number of groups.
    """
    groups, samples = len(sizes), sum(sizes)
    correlation = LEAST_CORRELATION if groups > 1 else ASSUMED_CORRELATION
    independent = samples**2 / sum(size * (1 + (size - 1) * correlation) for size in sizes)
    if groups == 1:
        return _wilson(accuracy, independent, NORMAL_QUANTILE)
    mean = sum(right) / samples
    squares = sum((count - mean * size) ** 2 for count, size in zip(right, sizes, strict=True))
    if variance := squares / samples**2 * groups / (groups - 1):
        independent = min(independent, mean * (1 - mean) / variance)
    return _wilson(accuracy, independent, _student_quantile(groups - 1))


def _wilson(share: float, count: float, quantile: float) -> tuple[float, float]:
    doubt = quantile**2 / count
    middle = (share + doubt / 2) / (1 + doubt)
    reach = math.sqrt(doubt * share * (1 - share) + doubt**2 / 4) / (1 + doubt)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))


def _student_quantile(freedom: int) -> float:
    """The series is good to 0.2% from three degrees of freedom, and spares the base install SciPy."""
    series = NORMAL_QUANTILE + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3 + 1.589 / freedom**4
    return {1: 12.706, 2: 4.303}.get(freedom, series)
