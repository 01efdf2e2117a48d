"""What to check after a failure for which no rank has been named. Only a network's gets network advice."""

import re

_NETWORK = (
    "Check that every rank was started and is alive, that MASTER_ADDR and MASTER_PORT can be reached from "
    "every host, that no firewall blocks connections between the hosts, and that GLOO_SOCKET_IFNAME "
    "(and NCCL_SOCKET_IFNAME or HCCL_SOCKET_IFNAME) names the interface that joins them."
)
_INTERFACE = "Set GLOO_SOCKET_IFNAME to an interface that this host has."

_DURING_THE_JOB = {
    r"closed by peer|reset by peer|broken pipe|has exited|pair closure|was interrupted": (
        "A rank has ended or given up: read its output. Every rank must make the same calls in one order."
    ),
    r"no route to host|network is unreachable|connection timed out|connectFullMesh": _NETWORK,
    r"unable to find (address|interface)": _INTERFACE,
    r"timed[ -]?out|time-?out": (
        "A rank is frozen, or is busy with something else. If that is meant to take so long, raise the "
        "timeout. After gradslab.init(), such a rank is named with the line that it stands at."
    ),
}
_AT_THE_START = {
    r"EADDRINUSE|address already in use": "Another program uses that port. Choose another MASTER_PORT.",
    r"unable to find (address|interface)": _INTERFACE,
}


def _first_match(rules: dict[str, str], error: BaseException) -> str:
    return next((text for words, text in rules.items() if re.search(words, str(error), re.IGNORECASE)), "")


def after_failure(error: BaseException) -> str:
    return _first_match(_DURING_THE_JOB, error)


def after_failed_start(error: BaseException, one_host: bool) -> str:
    local = "Check that every rank was started, with the same MASTER_PORT and WORLD_SIZE, and is alive."
    return _first_match(_AT_THE_START, error) or (local if one_host else _NETWORK)
