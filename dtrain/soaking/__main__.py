"""A client process of a soak test: loads a workload, and takes each turn that comes down its line."""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

from dtrain.core.wire import unpack
from dtrain.errors import DtrainError
from dtrain.system.orphans import die_with_parent

die_with_parent()
workload, line = unpack(np.fromfile(sys.argv[1], np.uint8)), Connection(int(sys.argv[2]))
with suppress(EOFError):
    while True:
        turn = line.recv()
        try:
            line.send(turn and workload.run(turn))
        except DtrainError as error:
            line.send(error)
