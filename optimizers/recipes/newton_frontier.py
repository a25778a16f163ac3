"""`frontier` with Toner's form of Newton-Muon. Nobody has published this, and it is untuned on the benchmark."""

from optimizers import RadialBrake
from optimizers.recipes import frontier
from optimizers.recipes.common import with_toner

RECIPE = with_toner(frontier.RECIPE, outer_before=RadialBrake)
