"""Newton-Muon's preconditioner in `frontier`. Nobody has published this, and it is untuned on the benchmark."""

from optimizers.recipes import frontier
from optimizers.recipes.common import with_newton

RECIPE = with_newton(frontier.RECIPE, period=64)
