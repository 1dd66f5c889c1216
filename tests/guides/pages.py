"""Follows a guide of `docs/guides/` as its reader does. Each fenced block must be one of these:

- `yaml` or `python` whose first line is `# NAME`: a file to write.
- `sh`: commands to run.
- `text` after `sh`: lines that those commands print, in that order. Numbers may differ, and `…` stands for anything.

Each `steps:` is divided by a constant, and a run's id is replaced by the one that was really printed. To save starting
a process for every job, the jobs of `snakelm run` are computed in this process first. The real command then finds them
in the store, publishes them and prints its summary.
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.projects import MERGED_OUTPUT, ROOT, Project

GUIDES = ROOT / "docs" / "guides"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUN_ID = re.compile(r"\b(?:pretrain|sft|dpo)-[0-9a-f]{8}\b")
NUMBER = r"[-+]?\d(?:[\d,.:]*\d)?(?:e[-+]?\d+)?(?:[kMG]\b| (?:s|min|h|[kMG]B)\b)?"
VARYING = re.compile(rf"({RUN_ID.pattern}|{NUMBER}|\s*…\s*|\s+)")
SERVER = "127.0.0.1:8000"
TYPED_INTO_CHAT = "What is a fox?\n"


@dataclass
class File:
    name: str
    text: str


@dataclass
class Commands:
    script: str
    shown: str = ""


def blocks_of(page):
    assert not re.search("```|~~~", FENCED.sub("", page)), "a fence is indented, unclosed or made of tildes"
    blocks = []
    for language, text in FENCED.findall(page):
        if language == "sh":
            blocks.append(Commands(text))
        elif language == "text" and blocks and isinstance(blocks[-1], Commands):
            blocks[-1].shown += text
        else:
            named = re.match(r"# (\S+\.\w+)\n", text)
            assert named and language in ("yaml", "python"), f"neither a file, commands nor their output:\n{text}"
            blocks.append(File(named[1], text))
    return blocks


def _pattern(piece):
    if RUN_ID.fullmatch(piece):
        return f"({RUN_ID.pattern})"
    if re.fullmatch(NUMBER, piece):
        return NUMBER
    if piece == "documents":  # The reader's few files may give only one for validation.
        return "documents?"
    if "…" in piece:
        return ".*"
    return r"\s+" if piece.isspace() else re.escape(piece)


def match_output(shown, printed):
    """Fails unless each shown line was printed. Returns the printed id for each shown one."""
    ids = {}
    remaining = (line.strip() for line in printed.splitlines())
    for line in map(str.strip, shown.splitlines()):
        if line in ("", "…"):
            continue
        pattern = re.compile("".join(map(_pattern, VARYING.split(line))))
        found = next(filter(None, map(pattern.fullmatch, remaining)), None)
        assert found, f"the page shows\n{line}\nbut the command printed\n{printed}"
        ids |= dict(zip(RUN_ID.findall(line), found.groups(), strict=True))
    return ids


def commands_of(script):
    return script.replace("\\\n", "").splitlines()


class Reader(Project):
    """Works in an empty folder, on one CPU, with snakelm's commands on the PATH."""

    def __init__(self, folder, shrink):
        folder.mkdir()
        super().__init__(folder)
        self.shrink = shrink
        self.environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        # `snakelm run` takes all CPUs, and its threads would wait for each other while other tests hold them.
        cpus = sorted(os.sched_getaffinity(0))
        self._one_cpu = ["taskset", "--cpu-list", str(cpus[os.getpid() % len(cpus)])]
        self.ids = {}
        self.server = None
        self._address = SERVER
        self.printed = []
        """Each block of commands as the page has it, with its output."""

    def follow(self, name, wrapper=(), before=lambda script: None):
        """`wrapper` is a program that runs each shell command, and `before` is called with each block of commands."""
        for block in blocks_of((GUIDES / name).read_text(encoding="utf-8")):
            if isinstance(block, File):
                (self.folder / block.name).write_text(self._adapted(block.text), encoding="utf-8")
            else:
                before(block.script)
                output = "".join(self._run(command, wrapper) for command in commands_of(self._adapted(block.script)))
                self.printed.append((block.script, output))
                self.ids |= match_output(block.shown, output)

    def shell(self, command, wrapper=()):
        words = [*self._one_cpu, *wrapper, "bash", "-o", "pipefail", "-c", command]
        return self._call(words, check=True, env=self.environment, timeout=900, stdin=subprocess.DEVNULL).output

    def outputs(self, words):
        """What was printed by each block that has these words."""
        return [output for script, output in self.printed if words in script]

    def _run(self, command, wrapper):
        program, *arguments = shlex.split(command, comments=True)
        if program != "snakelm":
            return self.shell(command, wrapper)
        if arguments[0] == "serve":
            return self._serve(arguments)
        if arguments[0] != "run":
            return self.snakelm(*arguments, typed=TYPED_INTO_CHAT.encode()).output
        results = [Path(word).parts[1] for word in arguments if word.startswith("results/")]
        return self.build(*results, publish=False).output + self.shell(command, wrapper)

    def _serve(self, arguments):
        """Starts the server on a free port, which later blocks get in place of 8000. The test must end it."""
        command = [*self._one_cpu, "snakelm", *arguments, "--port", "0"]
        self.server = subprocess.Popen(command, cwd=self.folder, env=self.environment, **MERGED_OUTPUT)
        line = self.server.stdout.readline()
        self._address = re.search(r"127\.0\.0\.1:\d+", line)[0]
        return line

    def _adapted(self, text):
        text = text.replace(SERVER, self._address)
        text = re.sub(r"(?<=\bsteps: )\d+", lambda steps: str(int(steps[0]) // self.shrink), text)
        return RUN_ID.sub(lambda shown: self.ids[shown[0]], text)
