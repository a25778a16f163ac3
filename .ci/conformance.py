"""Run the conformance check another way: conformance.py eigen|gpu [the check's arguments].

`gpu` takes a GPU's route in float32: matrix products, Cholesky-QR, and refreshes in the background.
"""

import runpy
import sys

import optimizers
from optimizers.stages import decompositions, roots

way, build = sys.argv.pop(1), optimizers.build_optimizer


def build_that_way(*arguments):
    optimizer = build(*arguments, backend={"gpu": "float32", "eigen": "eigen"}[way])
    optimizer.refreshes_at_once = way != "gpu"
    return optimizer


optimizers.build_optimizer = build_that_way
decompositions.prefers_cholesky = lambda _, t: way == "gpu" and t >= decompositions.CHOLESKY_FROM_STEP
roots.prefers_products = lambda _: way == "gpu"
sys.path.insert(0, "../shared/conformance")
runpy.run_path("../shared/conformance/check.py", run_name="__main__")
