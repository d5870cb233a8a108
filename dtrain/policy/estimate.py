"""How much memory a rank will need. `benchmarks/estimate.py` checks these figures against real peaks."""

import math
from dataclasses import dataclass

_MIB = 1 << 20
RANK_BYTES = 60 * _MIB  # Python, NumPy and XGBoost, at the least
_WORKING_BYTES = 80 * _MIB  # what those three take beyond that, and the batch in hand
_PANDAS_BYTES = 110 * _MIB  # pandas and scikit-learn
IDLE_RANK_BYTES = RANK_BYTES + _WORKING_BYTES + _PANDAS_BYTES  # at the most
_CUDA_BYTES = 600 * _MIB  # a context and NCCL's buffers: a guess, which never leads to a refusal
_HISTOGRAM_BYTES_A_BIN = 16


@dataclass(frozen=True)
class Load:
    """One rank's share of a fit."""

    rows: int
    features: int
    density: float  # the share of cells that aren't missing
    outputs: int  # classes or targets
    bins: int  # the bins of all features together
    widest_bins: int  # the most bins that any one feature has
    nodes: int  # the most nodes in one tree
    eval_rows: int = 0
    binned: bool = True
    loads_pandas: bool = False


@dataclass(frozen=True)
class Estimate:
    least_bytes: int  # what the fit certainly needs, even with its matrix on disk
    peak_bytes: int  # the likely peak with the matrix in memory
    matrix_bytes: int
    histogram_bytes: int
    gpu_least_bytes: int  # if the fit is on a GPU: the packed bins, and what each row certainly needs
    gpu_peak_bytes: int


def estimate(load: Load) -> Estimate:
    cells, eval_cells = (rows * load.features * load.density for rows in (load.rows, load.eval_rows))
    if load.density < 1:
        matrix = 4 * cells + min(load.rows * load.features * 1.125, 10 * cells) * (2 if load.widest_bins > 256 else 1)
    else:
        matrix = cells * (4 if load.widest_bins > 256 else 2)  # by row, and again by column
    matrix += 8 * load.rows
    raw = 0.0 if load.binned else 8 * cells
    # Each row has a label and a place in the tree, and for each output a margin and two gradients.
    certain = load.rows * (12 + 12 * load.outputs) + 8 * eval_cells + raw
    likely = certain + load.rows * (20 + (8 if load.outputs > 1 else 0)) + 4 * eval_cells + 2 * raw
    likely += load.eval_rows * (24 + 12 * load.outputs)
    histograms = int(load.nodes * load.bins * _HISTOGRAM_BYTES_A_BIN)
    rest = int(RANK_BYTES + _WORKING_BYTES + _PANDAS_BYTES * load.loads_pandas + likely + histograms)
    packed = cells * math.log2(load.widest_bins + 1) / 8 if load.binned else 0
    on_gpu = int(packed + 12 * load.rows * load.outputs), int(_CUDA_BYTES + 1.25 * packed + likely + histograms)
    return Estimate(int(RANK_BYTES + certain), rest + int(matrix), int(matrix), histograms, *on_gpu)
