import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from dtrain.core import bins


def cuts(batches, max_bin, ranks=1):
    """What the client would compute with the batches dealt out to `ranks` ranks."""
    hands = [list(enumerate(batches))[rank::ranks] for rank in range(min(ranks, len(batches)))]
    total = sum(sum(bins.totals(*batch) for _, batch in hand) for hand in hands)
    steps = bins.steps(total, max_bin, len(batches))
    parts = [bins.Summary.merge([bins.Summary.of(*b, steps, max_bin, n) for n, b in hand], max_bin) for hand in hands]
    return bins.Summary.merge(parts[::-1], max_bin).table(len(steps), max_bin, sparse=False)


@st.composite
def datasets(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    weighted, batches = draw(st.booleans()), []
    levels, holes = draw(st.sampled_from([1, 3, 9, 40, 10**6])), draw(st.sampled_from([0, 0.5, 0.99]))
    for rows in draw(st.lists(st.integers(1, 400), min_size=1, max_size=7)):
        x = np.column_stack([rng.integers(-levels, levels, rows), rng.lognormal(0, 5, rows) * (rng.random(rows) < 0.3)])
        x[rng.random(x.shape) < holes] = np.nan
        weight = (rng.random(rows) * (rng.random(rows) < 0.8)).astype(np.float32) if weighted else None
        batches.append((np.asfortranarray(x, np.float32), weight))
    return batches


@given(datasets(), st.sampled_from([2, 3, 8, 32]), st.integers(2, 5))
def test_table_is_the_same_on_any_ranks_and_keeps_ends_and_rare_values(batches, max_bin, ranks):
    table = cuts(batches, max_bin)
    np.testing.assert_array_equal(table, cuts(batches, max_bin, ranks))
    assert len(table) <= max_bin
    everything = np.concatenate([x if weight is None else x[weight > 0] for x, weight in batches])
    for column, chosen in zip(everything.T, table.T, strict=True):
        distinct, chosen = np.unique(column[~np.isnan(column)]), chosen[~np.isnan(chosen)]
        assert np.isin(chosen, distinct).all()
        assert chosen[:1].tolist() + chosen[-1:].tolist() == distinct[:1].tolist() + distinct[-1:].tolist()
        assert len(distinct) > max_bin or chosen.tolist() == distinct.tolist()


@given(datasets())
def test_sparse_gives_the_same_as_dense(batches):
    def stored(x):
        rows, columns = np.nonzero(~np.isnan(x))
        return sparse.csr_matrix((x[rows, columns], (rows, columns)), shape=x.shape)

    unweighted = [(x, None) for x, _ in batches]
    np.testing.assert_array_equal(cuts([(stored(x), None) for x, _ in batches], 8), cuts(unweighted, 8))


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_bins_hold_equal_weight_and_xgboost_takes_them_as_they_are(order):
    rng = np.random.default_rng(0)
    x = order(rng.lognormal(0, 4, 400_000).astype(np.float32))
    weight = np.where(x > 1, 9, 1).astype(np.float32)
    table = cuts(list(zip(np.split(x[:, None], 25), np.split(weight, 25), strict=True)), 64)[:, 0]
    shares = np.histogram(x, table, weights=weight)[0] / weight.sum()
    assert len(table) == 64 and shares.max() < 1.4 / 63
    np.testing.assert_array_equal(
        xgboost.QuantileDMatrix(table[:, None], max_bin=64).get_quantile_cut()[1][1:-1], table[1:]
    )
