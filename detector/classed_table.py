"""The layout of a table of classed flows, apart from the compiled code that makes one."""

import numpy as np

# The columns of a table of classed flows, which is sorted by window. A row stands for all the flows that are alike.
# A service is protocol * 65536 + port, and a shape is the outcome and then each attribute's bin, in base 64.
COLUMNS = ("window", "agent", "service", "shape", "flows")
WINDOW, AGENT, SERVICE, SHAPE, FLOWS = range(len(COLUMNS))
NO_FLOWS = np.zeros((0, len(COLUMNS)), np.int32)
