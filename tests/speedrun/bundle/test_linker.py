"""A user's files go into the script whole, and mean there what they mean as modules."""

import os
import sys
from dataclasses import replace

import pytest
import torch
from helpers import run, speedrun, toy_config

from speedrun.bundle.checks import check_script
from speedrun.bundle.script import write_script
from speedrun.errors import Refusal

STAGE = """
class Mine(Stage):
    def direction(self, update, step):
        return update * ({factor})

RECIPE = Recipe(steps=9, init=default_init, groups={{"*": Group([Adam(0.8, 0.9), Mine()], lr=0.01)}})
"""
COUNTER = "GAIN = 1\ndef configure(gain):\n    global GAIN\n    GAIN = gain\ndef gain():\n    return GAIN\n"

# By name: the top of the recipe file, its stage's factor, and its other files. Python makes each factor 3.
CASES = {
    "a registry": (
        "T = {}\ndef register(name):\n    return lambda f: T.setdefault(name, f)\n@register('a')\ndef f(): return 3",
        "T['a']()",
        {},
    ),
    "a call whose result is unused": ("C = {'a': 1}\nunused = C.update(a=3)", "C['a']", {}),
    "a registry of subclasses": (
        "class Base:\n    every = []\n    def __init_subclass__(cls): Base.every.append(cls)\n"
        "class A(Base): pass\nclass B(Base): pass\nclass C(Base): pass",
        "len(Base.every)",
        {},
    ),
    "a star import that registers": (
        "from table import *\nfrom tweaks import *",
        "sum(TABLE)",
        {"table.py": "TABLE = [1]", "tweaks.py": "from table import TABLE\n_ = TABLE.append(2)"},
    ),
    "a helper that runs between two statements": (
        "import table\ntable.TABLE.append(3)\nimport reader\ntable.TABLE.append(5)",
        "reader.SEEN",
        {"table.py": "TABLE = []", "reader.py": "import table\nSEEN = sum(table.TABLE)"},
    ),
    "a name that is copied before it changes": (
        "from counter import GAIN, configure, gain\nconfigure(2)",
        "GAIN + gain()",
        {"counter.py": COUNTER},
    ),
    "a helper's name that a function sets": (
        "import counter as c\ndef set_up():\n    c.GAIN = 3\nset_up()",
        "c.gain()",
        {"counter.py": COUNTER},
    ),
    "one name in three files": (
        "from one import f as g\nimport two\ndef f(): return g() + two.f()",
        "f()",
        {"one.py": "X = 1\ndef f(): return X", "two.py": "X = 2\ndef f(): return X"},
    ),
    "a package": (
        "from parts.inner import gain\nimport parts",
        "gain() + parts.ONE",
        {"parts/__init__.py": "ONE = 1", "parts/inner.py": "from . import ONE\ndef gain(): return 2 * ONE"},
    ),
    "a folder with no __init__": ("from loose import part", "part.GAIN", {"loose/part.py": "GAIN = 3"}),
    "an import that may fail": (
        "try:\n    from counter import gain\nexcept ImportError:\n    gain = None",
        "3 * gain()",
        {"counter.py": COUNTER},
    ),
    "a star import that hides builtins": ("from numpy import *", "int(sum(array([1, 2])))", {}),
    "a name of ours that is wrapped": ("import functools\nAdam = functools.partial(Adam, eps=1e-10)", "3", {}),
    "names of the trainer": ("rank = train = CONFIG = F = Monitor = sum = math = 1", "rank + train + sum * F", {}),
    "a block for when it is run alone": (
        "GAIN = 3\nif '__main__' == __name__:\n    import pytest\n    GAIN = 1",
        "GAIN",
        {},
    ),
    "a file beside it": (
        "from pathlib import Path\nGAIN = int((Path(__file__).parent / 'gain.txt').read_text())",
        "GAIN",
        {"gain.txt": "3"},
    ),
    "variables": (
        "import os\nGAIN = int(os.environ['IDEA_GAIN']) + int(os.getenv('IDEA_MORE', 0))",
        "GAIN",
        {},
    ),
    "a draw": ("import torch\nGAIN = torch.rand(()).item()", "round(GAIN / 0.4962565899 * 3, 5)", {}),
    "printing": ("print('loaded')", "3", {}),
}


def write_files(folder, top, factor, others):
    for name, text in {"idea.py": f"from optimizers import *\n{top}\n{STAGE.format(factor=factor)}", **others}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "idea.py"


DRIVER = """
import os, runpy, sys
sys.modules.update(optimizers=None, speedrun=None, train_gpt=None)
for path in sys.argv[1:]:
    os.environ.update(IDEA_GAIN="7", IDEA_MORE="7")
    sys.argv[0] = path
    runpy.run_path(path, run_name="__main__")
"""


def test_each_script_trains_with_the_idea_and_without_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("IDEA_GAIN", "3")
    monkeypatch.chdir(tmp_path)
    scripts = []
    for number, case in enumerate([("", "1", {}), ("", "3", {}), *CASES.values()]):
        config = toy_config("--recipe", path := write_files(tmp_path / str(number), *case), "--steps=2")
        scripts.append(tmp_path / f"script{number}.py")
        scripts[-1].write_text(write_script(config))
        for source in path.parent.rglob("*.py"):
            source.unlink()
    done = run(sys.executable, "-c", DRIVER, *scripts, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    plain, wanted, *found = (line.split()[1] for line in done.stdout.splitlines() if line.startswith("step:2/2"))
    assert dict(zip(CASES, found, strict=True)) == dict.fromkeys(CASES, wanted) and plain != wanted


@pytest.mark.parametrize("case", ["a helper that runs between two statements", "a package", "variables", "a draw"])
def test_the_check_passes_what_the_linker_gets_right(tmp_path, monkeypatch, case):
    monkeypatch.setenv("IDEA_GAIN", "3")
    assert check_script(toy_config("--recipe", write_files(tmp_path, *CASES[case]))).config.benchmark_model


def test_the_text_is_as_written_and_in_the_order_that_it_runs(tmp_path):
    top = "# why\nA = 1\n\n\n\nfrom helper import unused_too  # how\n\ndef   unused( ):\n\t'''é'''\n"
    path = write_files(tmp_path, top, "2", {"helper.py": '"""Mine."""\ndef unused_too(): ...\n'})
    status, script, _ = speedrun("bundle", path, "--preset=tiny")
    pieces = ["# why\nA = 1\n", '"""Mine."""\ndef unused_too(): ...', "# from helper import unused_too  # how\n\n"]
    places = [script.index(piece) for piece in [*pieces, "def   unused( ):\n\t'''é'''\n", STAGE.format(factor="2")]]
    assert status == 0 and places == sorted(places)


@pytest.mark.parametrize(
    ("top", "factor"),
    [
        ("from helper import get\nNAME = 2", "get()"),  # the helper's own NAME gets another name
        ("import optimizers.matrices as m\nm.schatten4 = m.frobenius", "1"),  # as a module, Soap keeps the old one
        ("GAIN = 3 if 'recipe' in __name__ else 1", "GAIN"),
    ],
)
def test_a_script_that_would_differ_from_its_recipe_is_refused(tmp_path, monkeypatch, top, factor):
    monkeypatch.setattr("optimizers.matrices.schatten4", sys.modules["optimizers.matrices"].schatten4)
    path = write_files(tmp_path, top, factor, {"helper.py": "NAME = 5\ndef get(): return globals()['NAME']"})
    path.write_text(path.read_text().replace("Mine()]", "Soap(period=1), Mine()]"))
    with pytest.raises(Refusal, match="would not do what the recipe does"):
        check_script(toy_config("--recipe", path))


def test_a_difference_in_a_late_phase_is_found(tmp_path):
    path = write_files(tmp_path, "GAIN = 3 if 'recipe' in __name__ else 1", "1 + self.during * GAIN", {})
    late = "    def __init__(self):\n        self.during = Span(7, 8)\n    def direction"
    path.write_text(path.read_text().replace("    def direction", late))
    with pytest.raises(Refusal, match="weights after step 701"):
        check_script(toy_config("--recipe", path, "--steps=900"))


def test_a_secret_is_never_written_into_a_script(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    status, script, _ = speedrun("bundle", write_files(tmp_path, "import os\nT = os.getenv('HF_TOKEN')", "2", {}))
    assert status == 0 and "hunter2" not in script
    status, script, said = speedrun(
        "bundle", write_files(tmp_path, "import os\nT = os.getenv('HF_TOKEN')", "len(T or 'a')", {})
    )
    assert status == 2 and "hunter2" not in script + said and os.environ["HF_TOKEN"] == "hunter2"


def test_two_recipes_with_helpers_of_one_name_each_get_their_own(tmp_path):
    for gain in ("0.123", "0.456"):
        path = write_files(tmp_path / gain, "from helper import GAIN", "GAIN", {"helper.py": f"GAIN = {gain}"})
        config = toy_config("--recipe", path)
        stage = config.recipe.groups["*"].stages[1]
        assert f"GAIN = {gain}" in write_script(config) and stage.direction(torch.ones(()), None) == float(gain)


def test_a_recipe_that_needs_the_real_depth_is_compared_there(tmp_path):
    top = "GAIN = 3 if 'recipe' in __name__ else 1\ndef default_init(m):\n    m.blocks[3].norm1.gains.data.add_(1)"
    config = replace(toy_config("--recipe", write_files(tmp_path, top, "GAIN", {})), num_layers=4)
    with pytest.raises(Refusal, match="weights after step 1"):
        check_script(config)
