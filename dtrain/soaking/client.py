"""A client process of a soak test, as the soak sees it. `__main__.py` is the other end."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from dtrain.errors import DtrainError, TrainingFailed
from dtrain.soaking.iteration import Outcome, Turn

_EXIT_SECONDS = 5


class ClientProcess:
    """Takes turns at a workload, one at a time. Its `line` can be read once a turn has ended, or the process has."""

    def __init__(self, workload_file: Path) -> None:
        self.line, theirs = Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_busy = False
        with theirs:
            command = [sys.executable, "-m", "dtrain.soaking", str(workload_file), str(theirs.fileno())]
            self.popen = subprocess.Popen(command, pass_fds=[theirs.fileno()], stderr=self._errors)

    def begin(self, turn: Turn | None) -> None:
        """Start a turn. None only asks for an answer, which shows that the process is ready."""
        self._is_busy = True
        with suppress(OSError):  # `outcome` reports its death
            self.line.send(turn)

    def outcome(self) -> Outcome | DtrainError:
        try:
            outcome: Outcome | DtrainError = self.line.recv()
        except (EOFError, OSError):
            code = self.popen.wait()
            self._errors.seek(0)
            return TrainingFailed(
                f"A client exited with {code}: {self._errors.read().decode(errors='replace')[-2000:]}"
            )
        self._is_busy = False
        return outcome

    def close(self) -> None:
        """End the process: as a program would end if it is between turns, and otherwise by force."""
        self.line.close()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(_EXIT_SECONDS * (not self._is_busy))
        self.popen.kill()
        self.popen.wait()
        self._errors.close()
