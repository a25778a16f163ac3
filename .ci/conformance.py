"""Run the conformance check with one back end forced: conformance.py BACKEND [the check's arguments]."""

import runpy
import sys
from functools import partial

import optimizers

optimizers.build_optimizer = partial(optimizers.build_optimizer, backend=sys.argv.pop(1))
sys.path.insert(0, "../shared/conformance")
runpy.run_path("../shared/conformance/check.py", run_name="__main__")
