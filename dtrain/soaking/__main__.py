"""One iteration in a new process: reads a workload from one file, and writes its outcome to another."""

import pickle
import sys
from pathlib import Path

import numpy as np

from dtrain.core.wire import unpack
from dtrain.errors import DtrainError

workload, result = map(Path, sys.argv[1:])
try:
    result.write_bytes(pickle.dumps(unpack(np.fromfile(workload, np.uint8)).run()))
except DtrainError as error:
    result.write_bytes(pickle.dumps(error))
