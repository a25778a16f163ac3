"""Record 20 with Toner's form of Newton-Muon. Nobody has published this, and it is untuned on the benchmark."""

from optimizers import NorMuon
from optimizers.recipes import contra_soft
from optimizers.recipes.common import with_toner

RECIPE = with_toner(contra_soft.RECIPE, outer_before=NorMuon)
