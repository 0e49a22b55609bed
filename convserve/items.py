"""What travels along the one path."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Sample: TypeAlias = NDArray[np.float32]
"""One input of exactly the model's shape."""
