"""Hosts on this machine: each has its own network, name, process ids and view of /etc/hosts.

A bridge in a further namespace joins them, and nothing leads out of it. The namespaces have no
names. Each lasts as long as a process that reads a pipe from the tests, so it goes, with all that
runs in it, however the tests end.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
NAMES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
PATIENCE_SECONDS = 150


class Unavailable(Exception):
    pass


class Network:
    def __init__(self, shell):
        self.shell, self._holders, self._logs = shell, [], []

    def build(self):
        if sys.platform != "linux":
            raise Unavailable("only Linux has them")
        if absent := [n for n in ("ip", "unshare", "nsenter") if not shutil.which(n, path=PATH)]:
            raise Unavailable(f"{', '.join(absent)} not found")
        is_root = os.geteuid() == 0
        self._as_root = [] if is_root else ["--user", "--preserve-credentials"]
        switch = self._hold(["unshare", "--net", *([] if is_root else ["--map-root-user"])])
        self._in_switch = self._enter(switch)
        self.configure("ip link add switch type bridge; ip link set switch up")
        return [Host(self, name, address) for name, address in NAMES.items()]

    def close(self):
        for holder in reversed(self._holders):
            holder.stdin.close()
            holder.wait()

    def configure(self, script, inside=None):
        command = [*(inside or self._in_switch), "sh", "-ec", script]
        done = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(done.stderr.strip())

    def new_host(self):
        """Return the id of a process in new namespaces, and the command that enters them."""
        kinds = ["--net", "--uts", "--mount", "--propagation=private", "--pid", "--mount-proc"]
        holder = self._hold([*self._in_switch, "unshare", *kinds, "--kill-child"])
        pids = f"--pid=/proc/{holder}/ns/pid_for_children"
        return holder, self._enter(holder, "--uts", "--mount", pids, f"--wd={self.shell.folder}")

    def new_log(self, name):
        self._logs.append(self.shell.folder / f"{len(self._logs)}-{name}.log")
        return self._logs[-1]

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            if time.monotonic() > deadline:
                pytest.fail("".join(f"\n{log.name}:\n{log.read_text()}" for log in self._logs))
            time.sleep(0.1)
        return result

    def _enter(self, pid, *more):
        return ["nsenter", f"--target={pid}", *self._as_root, "--net", *more]

    def _hold(self, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo ready; exec cat"], env={"PATH": PATH}, text=True, **pipes
        )
        self._holders.append(holder)
        if holder.stdout.readline() != "ready\n":
            raise Unavailable(holder.stderr.read().strip())
        return holder.pid


class Host:
    def __init__(self, network, name, address):
        self.name, self.address, self._network = name, address, network
        self._holder, self._inside = network.new_host()
        # As on Debian, a host's own name is a loopback address to it.
        known = {"localhost": "127.0.0.1", **NAMES, name: "127.0.1.1"}
        network.shell.write(f"{name}.hosts", "".join(f"{ip} {n}\n" for n, ip in known.items()))
        network.configure(
            f"ip link add {name} type veth peer name eth0 netns {self._holder}; "
            f"ip link set {name} up master switch"
        )
        network.configure(
            f"hostname {name}; mount --no-mtab --bind {name}.hosts /etc/hosts; ip link set lo up; "
            f"ip address add {address}/24 dev eth0; ip link set eth0 up",
            self._inside,
        )

    def __str__(self):
        return f"{self.name} at {self.address}"

    def start(self, *arguments, **variables):
        """Run Python here."""
        shell, log = self._network.shell, self._network.new_log(self.name)
        environment = {k: v for k, v in shell.environment.items() if not k.endswith("_IFNAME")}
        environment |= {"TMPDIR": str(shell.folder), "OMP_NUM_THREADS": "1", **variables}
        with open(log, "a") as file:
            command = [*self._inside, sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        shell.started.append(process)
        return Launcher(self._network, process, log)

    def cut(self):
        """Drop all packets, with no sign to either side."""
        self._network.configure(f"ip link set {self.name} nomaster")

    def mend(self):
        self._network.configure(f"ip link set {self.name} master switch")

    def processes(self):
        """Map the ids that this host's live processes have on it to those of their parents."""
        found = {}
        for path in Path(f"/proc/{self._holder}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, parent = (path / "stat").read_text().rpartition(")")[2].split()[:2]
                if state != "Z" and path.name != "1":
                    found[int(path.name)] = int(parent)
        return found

    def kill(self, only_launchers=False):
        pids = [pid for pid, parent in self.processes().items() if not (only_launchers and parent)]
        self._network.configure(
            f"kill -{signal.SIGKILL:d} {' '.join(map(str, pids))} || true", self._inside
        )


class Launcher:
    def __init__(self, network, process, log):
        self._network, self._process, self._log = network, process, log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def reports(self):
        return [line for line in self.output.splitlines() if line.startswith("braidflow: ")]

    def wait_for(self, text):
        self._network.wait_for(lambda: self._process.poll() is not None or text in self.output)
        assert text in self.output, self.output

    def status(self):
        self._network.wait_for(lambda: self._process.poll() is not None)
        return self._process.returncode
