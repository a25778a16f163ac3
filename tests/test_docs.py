"""The manual's links lead somewhere, and its commands are ones that the command line takes."""

import re
import shlex
from dataclasses import MISSING, fields, is_dataclass

import pytest
from helpers import ROOT, synthetic_step, toy_model

import optimizers
from benchmarks.dry_run import dry_run_parser
from speedrun.cli import speedrun_parser
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

STUDIES = ["forks_and_search", "proxy", "claims", "own_recipe"]
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/*.md"),
    *(path for study in STUDIES for path in ROOT.glob(f"records/not_the_benchmark/*_{study}/*.md")),
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_commands_to_copy_are_understood():
    lines = [line for page in PAGES for line in re.findall(r"^\./run\.sh([^\[\n>&]*)$", page.read_text(), re.MULTILINE)]
    commands = [shlex.split(line, comments=True) for line in lines if "…" not in line]
    assert len(commands) > 25
    for words in (words for words in commands if words[:1] not in (["test"], ["bench"], ["gpu-report"])):
        if words[:1] == ["dry-run"]:
            assert dry_run_parser().parse_args(words[1:])
            continue
        assert speedrun_parser().parse_args(words if words and words[0][0] != "-" else ["train", *words]).function


def leaderboard():
    section = (ROOT / "docs/recipes.md").read_text().partition("## The leaderboard")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^\| (\d+) \| [^|]+ \| (\d+) \| \[?`([^`]+)`", section)


def test_the_leaderboard_has_every_row_with_the_step_that_is_reproduced():
    reproduced = re.findall(r"(?m)^\| (\d+) \| `[^`]+` \| (\d+) \|", (ROOT / "docs/reproduce.md").read_text())
    assert [(row, steps) for row, steps, _ in leaderboard()] == reproduced and len(reproduced) == 46


@pytest.mark.parametrize(
    ("steps", "line"), [pytest.param(steps, line, id=row) for row, steps, line in leaderboard() if line != "reproduce"]
)
def test_each_line_of_the_leaderboard_is_accepted_and_scored_at_its_step(steps, line):
    config = config_elsewhere(trainer_parser("").parse_args(["--recipe", *shlex.split(line)]))
    assert config.scored_step == int(steps) and not config.departure()


def signature_of(kind):
    def shown(field):
        named = {optimizers.NS12: "NS12"}.get(field.default) or repr(field.default).replace("'", '"')
        return field.name if field.default is MISSING else f"{field.name}={named}"

    if kind is optimizers.TorchOptimizer:
        return "TorchOptimizer(optimizer, **settings)"
    given = [field for field in fields(kind) if field.init]
    return f"{kind.__name__}({'*, ' * any(field.kw_only for field in given)}{', '.join(map(shown, given))})"


def test_the_reference_has_the_signature_and_defaults_of_every_stage_and_schedule():
    kinds = [getattr(optimizers, name) for name in set(optimizers.__all__) - {"Clock", "Step"}]
    wanted = [signature_of(kind) for kind in kinds if isinstance(kind, type) and is_dataclass(kind)]
    listed = re.findall(r"(?m)^\| `(\w+\(.*?\))` \|", (ROOT / "docs/reference.md").read_text())
    assert sorted(listed) == sorted(wanted) and len(listed) > 40


def test_the_guide_names_every_hook_of_a_stage():
    page = (ROOT / "docs/writing.md").read_text()
    assert [name for name in vars(optimizers.Stage) if name[0] != "_" and not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("number", range(5))
def test_each_recipe_of_the_guide_takes_other_steps_than_muon(tmp_path, number):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/writing.md").read_text(), re.DOTALL)
    (tmp_path / "idea.py").write_text(examples[number])
    weights = []
    for recipe in (str(tmp_path / "idea.py"), "muon"):
        optimizer = optimizers.build_optimizer(recipe, model := toy_model(recipe))
        synthetic_step(model, optimizer, 0)
        weights.append(model.blocks[0].mlp.fc.weight)
    assert weights[0].isfinite().all() and not weights[0].equal(weights[1])
