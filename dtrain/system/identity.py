"""Who is running this process. It is the process's own word, not proof."""

import getpass
import os


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        return str(os.getuid())
