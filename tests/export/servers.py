"""Real llama.cpp and Ollama, each on a free port of the loopback interface."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import requests

from tests.projects import needs_program, wait_for


class Server:
    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._session = requests.Session()
        self._session.trust_env = False

    def __call__(self, route, **body):
        answer = self._session.request(
            "POST" if body else "GET", f"http://127.0.0.1:{self.port}/{route}", json=body or None, timeout=60
        )
        assert answer.ok, answer.text
        return answer.json()

    @contextmanager
    def running(self, command, log, health, environment=None):
        def is_up():
            assert process.poll() is None, log.read_text()[-2000:]
            with suppress(requests.RequestException, AssertionError):
                return self(health)

        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True) as process,
        ):
            try:
                wait_for(is_up, 60)
                yield self
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With the runners that it started.


def llama_server(path, *options):
    server = Server()
    command = [needs_program("llama-server"), "--model", path, "--host", "127.0.0.1", "--port", str(server.port)]
    return server.running([*command, "--threads", "1", "--jinja", *options], path.with_suffix(".log"), "health")


class Ollama(Server):
    def __init__(self, home):
        super().__init__()
        self.host = f"127.0.0.1:{self.port}"
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": self.host,
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        self._log = home / "ollama.log"

    def serving(self):
        return self.running([needs_program("ollama"), "serve"], self._log, "api/version", self._environment)

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "--file", modelfile]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    def chat(self, model, messages, tools=None, **options):
        options = {"temperature": 0, "num_thread": 1} | options
        return self("api/chat", model=model, messages=messages, tools=tools, stream=False, options=options)

    def prompt(self, model, messages, tools=None):
        body = {"messages": messages, "tools": tools, "options": {"num_thread": 1}, "_debug_render_only": True}
        return self("api/chat", model=model, stream=False, **body)["_debug_info"]["rendered_template"]
