"""Start command lines as a user would, and see what they leave behind."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest


class Shell:
    """Runs Python command lines in an empty folder, as a user with a clean environment would."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        inherited = ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "PYTHONUNBUFFERED", "FORCE_COLOR")
        self.environment = {k: v for k, v in os.environ.items() if k not in inherited}

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def start(self, *arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def start_run(self, *arguments):
        return self.start("-m", "braidflow", "run", *arguments)

    def finish(self, process, stdin=""):
        stdout, stderr = process.communicate(stdin, timeout=240)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def python(self, *arguments):
        return self.finish(self.start(*arguments))

    def run(self, *arguments, stdin=""):
        return self.finish(self.start_run(*arguments), stdin)


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        process.kill()
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def survivors(pids):
    for _ in range(200):  # A signal takes a moment to arrive.
        if not any(map(is_running, pids)):
            break
        time.sleep(0.05)
    return list(filter(is_running, pids))
