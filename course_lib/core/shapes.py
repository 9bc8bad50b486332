"""The legend of axis names.

prompt    one row for each prompt
group     the responses sampled for a prompt
response  all the responses that a prompt has; the same axis as `group`, filled by listing
listed    the responses of all prompts, one prompt after another, with no blanks
token     the positions in a response, padded on the right
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

Scalar = Float[Tensor, ""]
PerPrompt = Float[Tensor, " prompt"]
PerSample = Float[Tensor, "prompt group"]
PerResponse = Float[Tensor, "prompt response"]
Flat = Float[Tensor, " listed"]
PerToken = Float[Tensor, "prompt group token"]
TokenIds = Int[Tensor, "prompt group token"]

Floats = NDArray[Any]  # float64; NumPy's stubs take a weighted bincount for integers
Ints = NDArray[np.int64]
