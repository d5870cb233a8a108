"""Who is running this process, and where. It is the process's own word, not proof."""

import getpass
import os
import socket


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        return str(os.getuid())


def host() -> str:
    return socket.gethostname()
