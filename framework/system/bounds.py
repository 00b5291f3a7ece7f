"""Number types with bounds, for config keys and for the options of plugins.

The upper bounds are far above real use. Past them, a library would overflow or a run would never answer.
"""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
BelowOne = Annotated[float, Ge(0), Lt(1)]
Share = Annotated[float, Gt(0), Le(1)]
PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]

MAX_COUNT = 10**9
MAX_RANKS = 2**20
MAX_NODE_RANKS = 256
MAX_SECONDS = 10**9  # 31 years; clocks that count nanoseconds overflow at nine times that

Count = Annotated[int, Gt(0), Le(MAX_COUNT)]  # of steps, or of the rows of a batch
Repeats = Annotated[int, Gt(0), Le(10**6)]
Samples = Annotated[int, Gt(0), Le(2**16)]  # for one prompt
Tokens = Annotated[int, Gt(0), Le(10**12)]  # a limit, which may be meant as none
NewTokens = Annotated[int, Gt(0), Le(2**24)]  # for which room is made
Ranks = Annotated[int, Gt(0), Le(MAX_RANKS)]
Seconds = Annotated[float, Gt(0), Le(MAX_SECONDS)]
Factor = Annotated[float, Ge(0), Le(1e30)]  # that float32 must hold
