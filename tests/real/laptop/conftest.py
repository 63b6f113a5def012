"""A laptop outside the site's network, a gateway, and an sshd on the gateway and on the login host.

The laptop has a route to the login host, but none to a node. Its files are under /tmp, which the
nodes cannot see.
"""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from support import PATIENCE, until
from systems import output

LOGIN = "10.77.0.100"
SSHD = "/usr/sbin/sshd"


def ip(words):
    output("ip", *words.split())


class Laptop:
    def __init__(self, stack, here, there):
        self._stack, self._here = stack, here
        number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        self._name, self._gateway = f"laptop{number}", f"gateway{number}"
        self._subnet, self._port = f"10.78.{number}", 2200 + number
        self.project, self.home = here / "my project", there / "user"
        #: The project's copy.
        self.copy = self.home / "from-laptop" / self.project.relative_to("/")
        for path in (self.project, self.home, here / "bin", here / "dask", here / "tmp"):
            path.mkdir()
        self._make_network(f"10.77.0.{150 + number}")
        self._make_keys()
        self._sshd = self._start_sshd("login", LOGIN, [])
        self._start_sshd("gateway", f"{self._subnet}.1", ["ip", "netns", "exec", self._gateway])
        self._configure_ssh()
        self.configure(command=f"echo Loading modules && {sys.executable} -m mpicluster")
        for name in (".bashrc", ".bash_profile", ".bash_logout"):
            (self.home / name).write_text(f"printf 'Welcome from {name} {{'\n")

    def _make_network(self, inner):
        laptop, gateway, subnet = self._name, self._gateway, self._subnet
        for name in (laptop, gateway):
            ip(f"netns add {name}")
            self._stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        # A bridge takes the lowest address of its ports, which must not change under other tests.
        ip(f"link add {gateway} address fe:ff:ff:ff:ff:ff type veth peer name site netns {gateway}")
        self._stack.callback(ip, f"link delete {gateway}")
        ip(f"link set {gateway} master eth0 up")
        ip(f"-n {gateway} link add wan type veth peer name wan netns {laptop}")
        for name, device, address in (
            (gateway, "site", f"{inner} peer {LOGIN}"),
            (gateway, "wan", f"{subnet}.1/24"),
            (laptop, "wan", f"{subnet}.2/24"),
        ):
            ip(f"-n {name} address add {address} dev {device}")
            ip(f"-n {name} link set {device} up")
        forwarding = "echo 1 >/proc/sys/net/ipv4/ip_forward"
        output("ip", "netns", "exec", gateway, "sh", "-c", forwarding)
        ip(f"-n {laptop} route add {LOGIN} via {subnet}.1")
        ip(f"route replace {subnet}.0/24 via {inner}")
        ip(f"neighbour flush to {inner}")

    def _make_keys(self):
        for name in ("host", "user"):
            output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(self._here / name))
        (self._here / "known").write_text(f"* {(self._here / 'host.pub').read_text()}")

    def _start_sshd(self, name, address, prefix):
        variables = {key: os.environ[key] for key in ("SLURM_CONF", "MPICLUSTER_HOME")}
        variables |= {key: value for key, value in os.environ.items() if key.startswith("OMPI_")}
        variables["HOME"] = self.home
        config, log = self._here / f"{name}.conf", self._here / f"{name}.log"
        (self._here / "banner").write_text("Authorised use only\n")
        config.write_text(
            f"ListenAddress {address}:{self._port}\nHostKey {self._here}/host\nPidFile none\n"
            f"AuthorizedKeysFile {self._here}/user.pub\nStrictModes no\nPermitUserRC no\n"
            f"AuthenticationMethods publickey\nBanner {self._here}/banner\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n"
        )
        Path("/run/sshd").mkdir(exist_ok=True)
        sshd = self._own(subprocess.Popen([*prefix, SSHD, "-D", "-f", config, "-E", log]))
        until(lambda: log.exists() and "Server listening" in log.read_text(), 30)
        return sshd

    def _configure_ssh(self):
        (self._here / "config").write_text(
            f"Host gateway\n HostName {self._subnet}.1\n"
            "Host behind\n ProxyJump gateway\n"
            f"Host shared\n ControlMaster auto\n ControlPath {self._here}/shared\n"
            f"Host *\n HostName {LOGIN}\n Port {self._port}\n BatchMode yes\n HostKeyAlias site\n"
            f" IdentityFile {self._here}/user\n IdentitiesOnly yes\n IdentityAgent none\n"
            f" UserKnownHostsFile {self._here}/known\n UpdateHostKeys no\n"
            " ServerAliveInterval 2\n ServerAliveCountMax 2\n GatewayPorts yes\n"
        )
        ssh = self._here / "bin/ssh"
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self._here}/config "$@"\n')
        ssh.chmod(0o755)

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(_kill_tree, process)
        return process

    def configure(self, **settings):
        hosts = dict.fromkeys(["centre", "behind", "shared"], settings)
        (self._here / "dask/mpicluster.yaml").write_text(yaml.dump({"mpicluster": {"ssh": hosts}}))

    def write(self, name, text):
        (self.project / name).parent.mkdir(parents=True, exist_ok=True)
        (self.project / name).write_text(textwrap.dedent(text))

    def start(self, *command):
        variables = {
            "PATH": f"{self._here}/bin:{os.environ['PATH']}",
            "HOME": str(self._here),
            "DASK_CONFIG": str(self._here / "dask"),
            "TMPDIR": str(self._here / "tmp"),
        }
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._name, *command],
            cwd=self.project,
            env=variables,
            text=True,
            **{"stdin": pipe, "stdout": pipe, "stderr": pipe},
        )
        return self._own(process)

    def run(self, *command, status=0):
        process = self.start(*command)
        stdout, stderr = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(command, status, stdout, stderr)

    def start_cli(self, host, *words):
        return self.start(sys.executable, "-m", "mpicluster", "--ssh", host, *words)

    def cli(self, host, *words, status=0):
        return self.run(sys.executable, "-m", "mpicluster", "--ssh", host, *words, status=status)

    def start_python(self, code):
        return self.start(sys.executable, "-uc", textwrap.dedent(code))

    def logins(self, host="login"):
        return (self._here / f"{host}.log").read_text().count("Accepted publickey")

    def listeners(self):
        lines = self.run("ss", "-Hltn").stdout.splitlines()
        return [line.split()[3] for line in lines]

    def files_with_keys(self):
        paths = [path for path in self._here.rglob("*") if path.is_file()]
        return [path for path in paths if b"BEGIN PRIVATE KEY" in path.read_bytes()]

    def connections(self):
        return psutil.Process(self._sshd.pid).children()

    def cut(self):
        """As a firewall does, which resets the connections."""
        for connection in self.connections():
            connection.kill()

    def set_network(self, state):
        """While it is down, packets vanish, and neither end is told."""
        ip(f"-n {self._gateway} link set wan {state}")


def _kill_tree(process):
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


@pytest.fixture
def laptop(slurm, need, folder, tmp_path_factory):
    need("site", os.path.exists(SSHD))
    with ExitStack() as stack:
        yield Laptop(stack, tmp_path_factory.mktemp("laptop"), folder)
