"""Checks that stages and recipes run on their settings when they are made."""

from collections.abc import Collection


class RecipeError(ValueError):
    """A recipe is unknown, or does not fit the model or the saved state."""


def check_decay_rates(owner: object, *rates: object) -> None:
    if any(isinstance(rate, int | float) and not 0 <= rate < 1 for rate in rates):
        raise RecipeError(f"{owner}: a decay rate must be at least 0 and below 1")


def check_not_negative(owner: object, **settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, int | float) and not value >= 0:
            raise RecipeError(f"{type(owner).__name__}.{name} must be at least 0, not {value}")


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise RecipeError(f"{name} must be a whole number of at least 1, not {count!r}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise RecipeError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
