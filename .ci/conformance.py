"""Run the conformance check another way: conformance.py eigen|gpu [the check's arguments].

`gpu` takes a GPU's route in float32: matrix products, Cholesky-QR, and refreshes in the background.
Toner's factors are made as on a GPU too, with their TF32 products rounded as there.
"""

import runpy
import sys

import optimizers
from optimizers.stages import decompositions, roots

way, build, by_products = sys.argv.pop(1), optimizers.build_optimizer, roots.powers_by_products
Tf32 = runpy.run_path("tests/reference/tf32.py")["Tf32"]


def with_tf32(*arguments):
    with Tf32("nearest"):
        return by_products(*arguments)


def build_that_way(*arguments):
    optimizer = build(*arguments, backend={"gpu": "float32", "eigen": "eigen"}[way])
    optimizer.refreshes_at_once = way != "gpu"
    return optimizer


optimizers.build_optimizer = build_that_way
decompositions.prefers_cholesky = lambda _, t: way == "gpu" and t >= decompositions.CHOLESKY_FROM_STEP
roots.prefers_products = lambda _: way == "gpu"
roots.powers_by_products = with_tf32
sys.path.insert(0, "../shared/conformance")
runpy.run_path("../shared/conformance/check.py", run_name="__main__")
