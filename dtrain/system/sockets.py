"""What a worker can tell of its rank's sockets."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_RETRANSMITTING = "01"


@dataclass(frozen=True)
class Unanswered:
    """A connection of a rank's whose packets get no answer."""

    host: str
    port: int
    was_open: bool


def unanswered(process: psutil.Process) -> Unanswered | None:
    """Find a connection that a firewall or a broken link has blocked. XGBoost itself would only wait.

    A peer that is merely frozen doesn't count, since its kernel still answers.
    """
    with suppress(OSError, psutil.Error):
        stuck = set()
        for table in Path(f"/proc/{process.pid}/net").glob("tcp*"):
            for line in table.read_text().splitlines()[1:]:
                _, _, _, _, _, timer, tries, _, _, inode, *_ = line.split()
                if timer.startswith(_RETRANSMITTING) and int(tries, 16):
                    stuck.add(f"socket:[{inode}]")
        for each in process.net_connections("tcp") if stuck else ():
            if each.raddr and str(Path(f"/proc/{process.pid}/fd/{each.fd}").readlink()) in stuck:
                return Unanswered(each.raddr.ip, each.raddr.port, each.status != psutil.CONN_SYN_SENT)
    return None


def is_free(port: int) -> bool:
    """Return whether XGBoost, which doesn't set SO_REUSEADDR, could bind this port."""
    with suppress(OSError), socket.socket() as trial:
        trial.bind(("", port))
        return True
    return False
