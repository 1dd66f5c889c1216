import json
import subprocess
import sys

import pytest

from pipeline.store.syntax import analyse
from tests.projects import ROOT, needs_program

SOURCE = """
import logging
from pipeline.config.base import Settings

log = logging.getLogger(__name__)
SCALE = 2

class MySettings(Settings):
    rate: float = 0.1

    def doubled(self):
        return 2 * self.rate

def compute(x):
    log.info("computing")
    if x < 0:
        raise ValueError("negative")
    return SCALE * x
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("SCALE = 2", "SCALE = (2)  # Why.", False),
        ("def compute(x):", 'def compute(x):\n    "Words."', False),
        ('log.info("computing")', 'log.warning(f"{x}")\n    if x:\n        log.info("more")', False),
        ('"negative"', '"below zero"', False),
        ("rate: float = 0.1", "rate: float = 0.1\n    new: int = 0", False),
        ("SCALE = 2", "SCALE = 2.0", True),
        ("2 * self.rate", "3 * self.rate", True),
        ("x < 0", "x <= 0", True),
        ('log.info("computing")', "log.info(x := 1)", True),
        ("ValueError", "StopIteration", True),
    ],
)
def test_the_hash_changes_with_what_a_file_computes_and_nothing_else(old, new, matters):
    assert old in SOURCE
    before, after = (analyse(text.encode(), ours=True)["hash"] for text in (SOURCE, SOURCE.replace(old, new)))
    assert (before != after) == matters


HASH_ALL = """
import json, pathlib, runpy
analyse = runpy.run_path("pipeline/store/syntax.py")["analyse"]
print(json.dumps({str(path): analyse(path.read_bytes(), ours=True) for path in pathlib.Path("pipeline").rglob("*.py")}))
"""


@pytest.mark.slow
def test_every_file_has_the_same_hash_under_another_python():
    other = needs_program("python3.14" if sys.version_info < (3, 14) else "python3.11")
    ours, theirs = (
        json.loads(subprocess.check_output([one, "-c", HASH_ALL], cwd=ROOT)) for one in (sys.executable, other)
    )
    assert len(ours) > 100
    assert theirs == ours


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("def _score(a):\n    return len(a)\nif __name__ == '__main__':\n    _score('')", "len", "-len"),
        ("from lengths import score\nif __name__ == '__main__':\n    score('')", "lengths", "widths"),
        ("def score(a):\n    log.info(seen.pop())", "pop", "clear"),
        ("TYPE_CHECKING = True\nif TYPE_CHECKING:\n    SCALE = 1", "= 1", "= 2"),
    ],
)
def test_every_statement_of_a_users_module_counts(source, old, new):
    before, after, commented = (
        analyse(text.encode(), ours=False)["hash"]
        for text in (source, source.replace(old, new), f'"""Words."""\n# More.\n{source}')
    )
    assert commented == before != after
