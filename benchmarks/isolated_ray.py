"""Runs a command where Ray can reach nothing but hosts of its own, and makes those hosts.

python benchmarks/isolated_ray.py COMMAND ...

Each host is a set of Linux namespaces, with no route out. All their processes end with the command.
It needs `unshare`, `nsenter`, `ip` and `tc`, and exits with 77 if it can't make a host.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HEAD_IP = "192.0.2.1"  # These addresses are reserved for documentation.
ADDRESS = f"{HEAD_IP}:6379"
HOW = "Ray is started only in a network of its own. Put `python benchmarks/isolated_ray.py` first."
CANNOT_RUN = 77

_NEW_HOST = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
_NEW_HEAD = [*_NEW_HOST, "--map-root-user"]
_RAY = str(Path(sys.executable).with_name("ray"))
# Only this process may believe in clusters, since the others would then ask for a route out.
_JOIN = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: sys.argv[-1]
main()
"""
_host_numbers = itertools.count(2)


def is_isolated():
    links = [name for _, name in socket.if_nameindex()]
    return "ISOLATED_RAY" in os.environ and all(x == "lo" or x.startswith("host") for x in links)


def quiet_environment(home):
    """Switches off everything in Ray that would look for an address outside."""
    from ray._private.accelerators import get_all_accelerator_resource_names

    # Without this file Ray asks the clouds' metadata servers, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "ISOLATED_RAY": "1",
        "HOME": str(home),
        "TMPDIR": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise it reports that reporting is off.
        # Ray detects only the accelerators whose number it isn't given.
        "RAY_OVERRIDE_RESOURCES": json.dumps(
            dict.fromkeys(get_all_accelerator_resource_names(), 0)
        ),
        # Otherwise it finds its own address from the route to a public name server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def started(command):
    """`ray start --block` stops its node when it is terminated."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def cluster():
    """Starts Ray's head on this host, with no CPUs for tasks, and connects to it."""
    import ray

    if not is_isolated():
        raise RuntimeError(HOW)
    options = ["--include-dashboard=false", "--num-cpus=0", "--node-ip-address", HEAD_IP]
    with started([_RAY, "start", "--head", "--block", *options]):
        ray.init(ADDRESS, _node_ip_address=HEAD_IP, log_to_driver=False)
        try:
            yield
        finally:
            ray.shutdown()


class Host:
    """Another node, with its own processes, shared memory and temporary files.

    Tasks that ask for the resource `name` run on it.
    """

    def __init__(self):
        number = next(_host_numbers)
        self.name, ip = f"host{number}", f"192.0.2.{number}"
        script = f"""
            mount -t tmpfs none /dev/shm; mount -t tmpfs none "$TMPDIR"; echo; read _ || true
            ip link set lo up; ip link set {self.name} up
            ip address add {ip} peer {HEAD_IP} dev {self.name}; exec "$@"
        """
        options = ["--num-cpus=4", f"--resources={json.dumps({self.name: 100})}"]
        join = ["start", "--block", "--address", ADDRESS, *options, "--node-ip-address", ip]
        command = [*_NEW_HOST, "sh", "-ec", script, "-", sys.executable, "-c", _JOIN, *join]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process.stdout.readline()  # Now its namespaces exist.
        pid = str(self._process.pid)
        run("ip", "link", "add", self.name, "type", "veth", "peer", self.name, "netns", pid)
        run("ip", "address", "add", HEAD_IP, "peer", ip, "dev", self.name)
        run("ip", "link", "set", self.name, "up")
        self._process.stdin.close()

    def _on_both_ends(self, *command):
        run(*command)
        run("nsenter", "--net", "--target", str(self._process.pid), *command)

    def cut(self):
        """Drops every packet without a word, as a broken cable does."""
        self._on_both_ends("tc", "qdisc", "add", "dev", self.name, "root", "pfifo", "limit", "0")

    def mend(self):
        self._on_both_ends("tc", "qdisc", "delete", "dev", self.name, "root")

    def has_process(self, pid):
        """`pid` is the number that the process has on this host."""
        on_host = ["nsenter", "--mount", "--target", str(self._process.pid)]
        return str(pid) in subprocess.check_output([*on_host, "ls", "/proc"], text=True).split()

    def kill(self):
        """Kills all of its processes at once."""
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        trial = "ip link add host0 type veth; tc qdisc add dev host0 root pfifo; nsenter -V"
        run(*_NEW_HEAD, "sh", "-ec", trial)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Network namespaces can't be made here, so Ray was not started. {error}")
        sys.exit(CANNOT_RUN)
    # The shell stays, since a namespace's first process must collect the ones that are orphaned.
    script = f'ip link set lo up; ip address add {HEAD_IP} dev lo; "$@"; exit'
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | quiet_environment(Path(home))
        command = [*_NEW_HEAD, "sh", "-ec", script, "-", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=environment))


if __name__ == "__main__":
    main()
