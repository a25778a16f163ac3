"""The steps at which a run validates."""

from speedrun.run.config import validates_at
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere


def test_frontier_validates_every_5_steps_at_the_end():
    config = config_elsewhere(trainer_parser("test").parse_args(["--recipe=frontier"]))
    assert [step for step in range(2360, 2451) if validates_at(config, step)] == [2375, *range(2400, 2451, 5)]


def test_track3_validates_on_the_benchmarks_grid_and_at_the_scored_step():
    config = config_elsewhere(trainer_parser("test").parse_args([]))
    wanted = [*range(0, 2736, 125), *range(2750, 3040, 25), 3030, 3040]
    assert [step for step in range(3041) if validates_at(config, step)] == wanted
