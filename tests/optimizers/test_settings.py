"""Changing a recipe by its keys."""

import pytest
from helpers import speedrun

from optimizers import Clock, Decay, Ramp, RecipeError, Stage, default_init, load_recipe
from optimizers.settings import apply_changes, is_number, list_entries


def settings(recipe):
    return {
        entry.key: entry.value for entry in list_entries(recipe) if not hasattr(entry.value, "__dataclass_fields__")
    }


def changed(name, *changes):
    before, after = settings(load_recipe(name)), settings(apply_changes(load_recipe(name), changes))
    return {key: after.get(key, "gone") for key in before | after if before.get(key) != after.get(key)}


@pytest.mark.parametrize("name", ["adamw", "contra-soft", "newton", "soap-muon", "gpt2-newton"])
def test_every_listed_number_can_be_set_and_nothing_else_moves(name):
    listing = speedrun("recipes", name)[1]
    for key, value in settings(load_recipe(name)).items():
        assert f"  {key} " in listing
        if is_number(value) and key != "steps":
            new = value + 1 if isinstance(value, int) else value * 0.5
            assert changed(name, f"{key}={new!r}") == {key: new}


@pytest.mark.parametrize(
    ("name", "change", "wanted"),
    [
        ("muon", "momentum=0.9", {"hidden.Nesterov.momentum": 0.9}),
        ("muon", " hidden.lr = 3e-2", {"hidden.lr.peak": 0.03}),
        ("muon", "head.lr=1/320", {"head.lr.peak": 1 / 320}),
        ("muon", "vectors.lr*=2", {"vectors.bias.lr.peak": 0.03, "vectors.gains.lr.peak": 0.03}),
        ("muon", "spectral.norm=schatten4", {"hidden.Spectral.norm": "schatten4"}),
        ("muon", "init=default_init", {"init": default_init}),
        ("muon", "hidden.Decay=off", {"hidden.Decay.rate": "gone"}),
        ("muon", "Aspect=Floor(0.3)", {"hidden.Floor.share": 0.3}),
        ("muon", "steps=3000", {"steps": 3000}),
        ("contra-soft", "steps=3000", {"steps": 3000, "scored_at": 2990}),
        ("contra-soft", "steps=6080", {"steps": 6080, "scored_at": 6060}),
        ("frontier", "steps*=2", {"steps": 4900, "scored_at": 4860, "validated_finely_from": 4800}),
        ("contra", "nor_muon.beta=0.9", {"hidden.NorMuon.beta": 0.9}),
        ("contra-soft", "v.Soap.floor=None", {"hidden.attn.v.Soap.floor": None}),
        ("contra-soft", "period*=2", {"hidden.mlp.Soap.period": 20, "hidden.attn.v.Soap.period": 20}),
    ],
)
def test_short_keys_and_kinds_of_value(name, change, wanted):
    assert changed(name, change) == wanted


def test_a_step_that_is_given_stays_whatever_the_order():
    for changes in (["scored_at=5000", "steps=6000"], ["steps=6000", "scored_at=5000"]):
        assert changed("contra-soft", *changes) == {"steps": 6000, "scored_at": 5000}


def test_a_key_with_two_meanings_is_refused():
    with pytest.raises(RecipeError, match=r"could mean hidden\.Soap\.beta, hidden\.NorMuon\.beta"):
        changed("contra-soft", "v.beta=0.5")


def in_hidden(key, value):
    return {f"hidden.{group}.{key}": value for group in ("mlp", "attn.v", "rest")}


@pytest.mark.parametrize(
    ("name", "keys", "value", "wanted"),
    [
        ("contra-soft", "Floor hidden.Floor FLOOR", "off", in_hidden("Floor.share", "gone")),
        ("contra-soft", "v.Floor hidden.attn.v.floor", "off", {"hidden.attn.v.Floor.share": "gone"}),
        ("contra-soft", "Floor hidden.Floor", "Floor(0.1)", in_hidden("Floor.share", 0.1)),
        ("contra-soft", "hidden.Floor.before floor.after", "Scale(2)", in_hidden("Scale.factor", 2)),
        ("contra-soft", "v.floor v.FLOOR hidden.attn.v.floor", "0.1", {"hidden.attn.v.Soap.floor": 0.1}),
        ("contra-soft", "v.floor", "None", {"hidden.attn.v.Soap.floor": None}),
        ("contra", "contra hidden.contra CONTRA Contra.contra", "0", {"hidden.Contra.contra": 0}),
        ("contra", "contra* hidden.contra*", "2", {"hidden.Contra.contra": 0.4}),
    ],
)
def test_a_stage_and_a_field_of_one_name_are_told_apart(name, keys, value, wanted):
    for key in keys.split():
        assert changed(name, f"{key}={value}") == wanted, key


@pytest.mark.parametrize("key", ["Contra", "hidden.Contra", "hidden.contra", "CONTRA"])
@pytest.mark.parametrize(("value", "second"), [("off", "Aspect"), ("Spectral()", "Spectral")])
def test_a_stage_with_a_field_of_its_own_name_is_removed_or_replaced(key, value, second):
    stages = apply_changes(load_recipe("contra"), [f"{key}={value}"]).groups["blocks.*.weight"].stages
    assert type(stages[1]).__name__ == second


@pytest.mark.parametrize(
    ("change", "message"), [("Floor=0.5", "Floor takes a stage"), ("v.floor=off", "Soap.floor takes a")]
)
def test_a_value_of_the_wrong_kind_does_not_go_to_a_namesake(change, message):
    with pytest.raises(RecipeError, match=message):
        changed("contra-soft", change)


@pytest.mark.parametrize("name", ["adamw", "contra-soft", "frontier"])
def test_a_number_for_a_rate_is_its_peak_and_keeps_its_shape(name):
    recipe = load_recipe(name)
    old, new = (one.groups["embed.weight"].lr for one in (recipe, apply_changes(recipe, ["embed.lr=0.1"])))
    old, new = ([rate.at(Clock(t, recipe.steps, recipe.steps)) for t in range(recipe.steps)] for rate in (old, new))
    assert new == pytest.approx([0.1 * rate / max(old) for rate in old])


def test_a_setting_can_become_a_schedule_and_shared_groups_stay_shared():
    recipe = apply_changes(load_recipe("muon"), ["Decay.rate*=1", "vectors.rate=Ramp(0.1, 0, end=9)"])
    assert recipe.groups["*.bias"] is recipe.groups["*.gains"]
    assert recipe.groups["*.bias"].stages[-1] == Decay(Ramp(0.1, 0, end=9))
    assert all(isinstance(stage, Stage) for group in recipe.groups.values() for stage in group.stages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("momentun=0.9", "nearest: hidden.Nesterov.momentum"),
        ("hiden.lr=0.1", "nearest: hidden.lr"),
        ("lr=0.1", "could mean hidden.lr, embed.lr, head.lr, vectors.lr"),
        ("momentum", "KEY=VALUE"),
        ("momentum=", "KEY=VALUE"),
        ("momentum=high", "takes a number"),
        ("momentum=0,9", "takes a number"),
        ("momentum=1.5", "below 1"),
        ("momentum=float('nan')", "takes a number"),
        ("momentum=True", "takes a number"),
        ("hidden.lr=-1", "cannot be scaled"),
        ("hidden.lr.peak=Ramp(1, 0, end=2)", "takes a number"),
        ("norm=l2", "one of frobenius"),
        ("count=2.5", "whole number"),
        ("Aspect=0", "takes a stage or off"),
        ("init*=2", "cannot be multiplied"),
        ("hidden.lr=10^-3", "Write a power with **"),
        ("momentum=Ramp(0.8, 0.9, end=10^3)", "Write a power with **"),
        ("hidden.lr.peak=-0.02", "must not be negative"),
        ("hidden.lr=Ramp(0.02, -0.001, end=3250)", "is -0.000993538 at step 3249"),
        ("hidden.lr*=-1", "must not be negative"),
        ("eps=-1e-8", "eps must be at least 0"),
        ("momentum=Ramp(0.85, 95, end=300)", "is 95 at step 3249"),
        ("momentum=Switch(0.9, -0.9, at_step=3000)", "below 1"),
        ("momentum=Switch(0.9, 'a', at_step=3000)", "gives no number at step 3000"),
        ("scored_at=(1,2)", "takes a number"),
        ("scored_at=2.5", "whole number"),
        ("validated_finely_from=-5", "whole number"),
        ("steps=0", "whole number"),
        ("Aspect=Soap(period=2, floor=-1)", "floor must be at least 0"),
        ("Aspect=Knots(5)", "is not one"),
    ],
)
def test_refused(change, message):
    status, _, said = speedrun("recipes", "muon", "--set", change)
    assert status == 2 and message in said and len(said.splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "change", "wanted"),
    [
        ("muon", "Aspect.after=NorMuon()", "Nesterov Spectral Aspect NorMuon Decay"),
        ("muon", "hidden.nesterov.before = Scale(2)", "Scale Nesterov Spectral Aspect Decay"),
        ("muon", "hidden.Decay.after=[Floor(0.3), Scale(2)]", "Nesterov Spectral Aspect Decay Floor Scale"),
        ("newton", "Nesterov.after=Newton", "Nesterov Newton Spectral Aspect Decay"),
        ("toner", "Nesterov.before=Toner", "Toner Nesterov Spectral Aspect Tone TonedDecay"),
    ],
)
def test_a_stage_is_inserted_or_moved_and_nothing_else_changes(name, change, wanted):
    recipe = apply_changes(load_recipe(name), [change])
    for parameter in ("blocks.0.attn.q.weight", "blocks.0.mlp.proj.weight"):
        assert " ".join(type(stage).__name__ for stage in recipe.group_of(parameter).stages) == wanted
    assert changed(name, change).keys().isdisjoint(settings(load_recipe(name)))
    assert recipe.groups["*.bias"] is recipe.groups["*.gains"]


def test_the_after_of_a_switch_is_still_a_number():
    assert set(changed("frontier", "Shampoo.after=12").values()) == {12}
    assert set(changed("frontier", "Shampoo.after=Scale(3)").values()) == {3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("Aspect.after=NorMuon", "no NorMuon to move"),
        ("Aspect.after=NorMoun()", "NorMoun"),
        ("Aspect.after=3", "not a stage or a list of stages"),
        ("Aspect.after=[]", "not a stage or a list of stages"),
        ("hidden.lr.after=Aspect()", "is not a stage"),
        ("Decay.after=Aspect()", "could mean"),
        ("Soap.after=Aspect()", "no setting 'Soap'"),
    ],
)
def test_a_bad_insertion_is_refused(change, message):
    with pytest.raises(RecipeError, match=message):
        apply_changes(load_recipe("muon"), [change])
