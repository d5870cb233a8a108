"""Every row is stored exactly once, and can be put back in order."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dtrain.core.folds import Fold
from dtrain.core.slots import cut
from dtrain.core.wire import unpack
from dtrain.policy.balance import Balance
from dtrain.read.encode import Encoder
from dtrain.read.tables import Parts, Tables

lengths = st.lists(st.sampled_from([0, 1, 7, 4000, 16_384, 20_479, 50_000]), min_size=1, max_size=6)


def stored(sizes, label_sizes, grouped):
    numbers = np.arange(sum(sizes))
    table = pa.table({"n": numbers, "word": np.array(["p", "q", "r"])[numbers // 9000 % 3], "g": numbers % 97})
    starts = np.cumsum([0, *sizes])
    roles = {"label": Parts(lambda: np.split(numbers, np.cumsum(label_sizes)))} | ({"group": "g"} if grouped else {})
    source = Tables(Parts(lambda: [table.slice(at, size) for at, size in zip(starts, sizes, strict=False)]), roles)
    return [(slot, unpack(blob)) for items in cut(source.pieces(Encoder())) for slot, blob in items]


@settings(max_examples=30)
@given(lengths, lengths, st.booleans())
def test_rows_once_in_recoverable_order_and_cut_the_same_however_they_came(sizes, label_sizes, grouped):
    seen, homes, slots = [np.empty(0)], {}, stored(sizes, label_sizes, grouped)
    for slot, batch in slots:
        places = slot.start + batch.roles.get("row", np.arange(batch.rows))
        words = batch.special[1]
        assert (batch.x[:, 0] == places).all() and (batch.roles["label"] == places).all()
        assert (words.names.to_numpy(False)[words.codes] == np.array(["p", "q", "r"])[places // 9000 % 3]).all()
        assert not grouped or all(homes.setdefault(g, slot.bucket) == slot.bucket for g in set(places % 97))
        seen.append(places)
    assert np.sort(np.concatenate(seen)).tolist() == list(range(sum(sizes)))
    whole = stored([sum(sizes)], [], grouped)
    assert [(s.start, s.rows, s.bucket) for s, _ in slots] == [(s.start, s.rows, s.bucket) for s, _ in whole]


class Worker:
    def __init__(self, threads, memory):
        self.info = SimpleNamespace(threads=threads, budget_bytes=memory)


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 8)), min_size=1, max_size=6), st.integers(1, 300))
def test_no_worker_gets_much_over_its_share(workers, batches):
    balance = Balance([Worker(*each) for each in workers])
    chosen = [balance.choose(10) for _ in range(batches)]
    assert all(chosen.count(link) <= share * (batches + len(workers)) + 1e-9 for link, share in balance.shares.items())


@given(st.integers(1, 500), st.integers(2, 7), st.booleans(), st.integers(0, 99))
def test_folds_share_out_the_rows_and_each_class(rows, folds, grouped, seed):
    label, group = np.arange(rows) % 5 == 0, np.arange(rows) // 3 if grouped else None
    parts = [Fold(k / folds, (k + 1) / folds, True, True, seed).rows(0, rows, label, group) for k in range(folds)]
    assert sorted(np.concatenate(parts)) == list(range(rows))
    rest = Fold(0, 1 / folds, False, True, seed).rows(0, rows, label, group)
    assert sorted([*rest, *parts[0]]) == list(range(rows))
    if grouped:
        assert sum(len(set(group[part])) for part in parts) == len(set(group))
    else:
        assert [label[part].sum() for part in parts] == pytest.approx([label.sum() / folds] * folds, abs=1)
