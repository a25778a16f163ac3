"""For each Python that the tests start: by default, a sixth of the time that importing torch takes is collection."""

import gc

gc.set_threshold(100_000)
