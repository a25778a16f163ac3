"""Newton-Muon's preconditioner in record 20. Nobody has published this, and it is untuned on the benchmark."""

from optimizers.recipes import contra_soft
from optimizers.recipes.common import with_newton

RECIPE = with_newton(contra_soft.RECIPE, period=64)
