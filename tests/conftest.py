import signal

import cloudpickle
import harness
import pytest
from hypothesis import settings

import dtrain

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
cloudpickle.register_pickle_by_value(harness)

# A shell starts a background command with SIGINT ignored, which the tests' own processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory):
    rig = harness.Rig(tmp_path_factory.mktemp("cluster"), workers=3)
    yield rig
    rig.close()


@pytest.fixture
def rig(shared_rig):
    """Three workers. Every test that uses them must leave them holding nothing."""
    shared_rig.heal()
    yield shared_rig
    shared_rig.assert_clean()


@pytest.fixture
def trainer(rig):
    with rig.trainer() as trainer:
        yield trainer


@pytest.fixture
def sized(rig):
    """A Trainer that leaves the number of ranks to dtrain."""
    with rig.trainer(ranks=None) as trainer:
        yield trainer


@pytest.fixture
def new_rig(tmp_path):
    """Makes a cluster that a test may ruin."""
    rigs = []

    def make(workers=2, **options):
        rigs.append(harness.Rig(tmp_path, workers, **options))
        return rigs[-1]

    yield make
    for made in rigs:
        made.close()


@pytest.fixture(scope="session")
def solo():
    """The embedded cluster, which has one worker."""
    with dtrain.Trainer() as trainer:
        yield trainer


@pytest.fixture(autouse=True)
def _by_value(request):
    """Callbacks that a test defines must reach workers that can't import it."""
    cloudpickle.register_pickle_by_value(request.module)
