import json
import subprocess
import sys

import pytest

from pipeline.store import syntax
from tests.projects import ROOT, needs_program

SOURCE = """
from lengths import score

SCALE = 2

def _compute(x):
    log.info(seen.pop())
    return SCALE * len(x)

if __name__ == "__main__":
    print(_compute(""), score(""))
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("SCALE = 2", "SCALE = (2)  # Why.", False),
        ("def _compute(x):", 'def _compute(x):\n    "Words."', False),
        ("SCALE = 2", "SCALE = 2.0", True),
        ("len(x)", "-len(x)", True),
        ("lengths", "widths", True),
        ("pop", "clear", True),
    ],
)
def test_the_hash_changes_with_all_but_comments_docstrings_and_layout(old, new, matters):
    assert old in SOURCE
    before, after = (syntax.analyse(text.encode())["hash"] for text in (SOURCE, SOURCE.replace(old, new)))
    assert (before != after) == matters


HASH_ALL = """
import json, pathlib, runpy
analyse = runpy.run_path("pipeline/store/syntax.py")["analyse"]
print(json.dumps({str(path): analyse(path.read_bytes()) for path in pathlib.Path("pipeline").rglob("*.py")}))
"""


@pytest.mark.slow
def test_every_file_has_the_same_hash_under_another_python():
    other = needs_program("python3.14" if sys.version_info < (3, 14) else "python3.11")
    theirs = json.loads(subprocess.check_output([other, "-c", HASH_ALL], cwd=ROOT))
    assert len(theirs) > 100
    assert theirs == {name: syntax.analyse((ROOT / name).read_bytes()) for name in theirs}
