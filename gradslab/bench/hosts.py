"""Two pretended hosts: network namespaces joined by a shaped veth pair.

Ranks in different namespaces cannot reach each other's abstract sockets, so they share no memory.
"""

import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

INTERFACE = "wire"


class HostsUnavailable(Exception):
    """This machine or user may not make namespaces."""


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words]

    def set_link(self, up: bool) -> None:
        _run("ip", "-n", self.namespace, "link", "set", INTERFACE, "up" if up else "down")

    def bytes_sent(self) -> int:
        return int(_run(*self.command("cat", f"/sys/class/net/{INTERFACE}/statistics/tx_bytes")))


def _run(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True, timeout=30, check=False)
    if done.returncode:
        raise HostsUnavailable(
            f"`{' '.join(words[:3])}` failed: {done.stderr.strip()}. It needs root on Linux."
        )
    return done.stdout


@contextmanager
def two_hosts(gbit: float | None) -> Iterator[list[Host]]:
    if not (shutil.which("ip") and shutil.which("tc")):
        raise HostsUnavailable("the ip and tc commands are missing. Install iproute2.")
    token = secrets.token_hex(4)
    hosts = [Host(f"gradslab-{token}-{number}", f"10.77.0.{number + 1}") for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _run("ip", "netns", "add", host.namespace)
            stack.callback(_run, "ip", "netns", "delete", host.namespace)
        ends = [(INTERFACE, "netns", host.namespace) for host in hosts]
        _run("ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
        for host in hosts:
            _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _run("ip", "-n", host.namespace, "link", "set", "lo", "up")
            host.set_link(up=True)
            if gbit is not None:
                shape = ["rate", f"{gbit * 1000:g}mbit", "burst", "256kb", "latency", "50ms"]
                _run("tc", "-n", host.namespace, "qdisc", "add", "dev", INTERFACE, "root", "tbf", *shape)
        yield hosts
