"""Run as a program, this solves a tiny problem, so that numba's JIT fills its cache on disk."""

import numpy as np

from shardplan.solver.compiling import can_keep_compiled_code
from shardplan.solver.local.dual_ascent import DualAscent
from shardplan.solver.local.neighbourhoods import NeighbourhoodSearch
from shardplan.solver.local.packed import Packed
from shardplan.solver.pairwise import Pairwise, Use

# Any function in this folder shows whether its code can be kept.
if __name__ == "__main__" and can_keep_compiled_code(Packed.__init__):
    costs = np.arange(2.0)
    packed = Packed(Pairwise([costs] * 2, [(0, 1, np.eye(2))], [Use(0, 0, 1, costs)], np.ones(1)))
    ascent, search = DualAscent(packed), NeighbourhoodSearch(packed, 0)
    search.start(ascent.choices, ascent.prices)
    search.step()
