"""Newton-Muon, as record 15 describes it: by @zhehangdu.

That record's script adds its hooks after compiling the model, so its preconditioner very probably never
ran. Here it does: the published step count may not hold, and the rates may need tuning.
"""

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Newton, Recipe, Spectral, normal_init
from optimizers.recipes.common import standard_auxiliary


def hidden(lr: float, decay: float, blocks: int = 1) -> Group:
    stages = [Newton(period=64, blocks=blocks), Nesterov(0.95), Spectral(), Aspect(), Decay(decay)]
    return Group(stages, lr=LinearCooldown(lr))


RECIPE = Recipe(
    steps=3300,
    scored_at=3275,
    init=normal_init,
    groups={
        "blocks.*.attn.[qkv].weight": hidden(lr=0.02, decay=0.025),
        "blocks.*.attn.proj.weight": hidden(lr=0.025, decay=0.025),
        "blocks.*.mlp.fc.weight": hidden(lr=0.03, decay=0.0375),
        "blocks.*.mlp.proj.weight": hidden(lr=0.03, decay=0.025, blocks=4),
        **standard_auxiliary(LinearCooldown),
    },
)
