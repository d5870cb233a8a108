"""Reading data as a fit or a prediction does, with no cluster."""

from dataclasses import dataclass

import numpy as np

from dtrain import Files
from dtrain.core import prepare
from dtrain.core.batch import concat
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema
from dtrain.core.wire import pack
from dtrain.read.encode import Encoder
from dtrain.read.files import FileSource
from dtrain.read.tables import Tables
from dtrain.worker import partitions


@dataclass
class Read:
    x: np.ndarray  # as the booster would see it
    schema: Schema  # as it would come back from a saved model
    notes: list[str]
    profile: Profile


def read(data, label=None, schema=None, **options):
    """Read a table or files for training or, given a model's schema, for that model."""
    roles = {} if label is None else {"label": label}
    if hasattr(data, "shape"):
        sources = [Tables(data, roles)]
    elif (files := Files(data, **options)).on_workers:
        sources = [partitions.one_file(files, roles, pack(item)) for item in partitions.find_files(files, None)[0]]
    else:
        sources = [FileSource(files, roles)]
    profile, batches = Profile(), []
    for source in sources:
        encoder = Encoder(schema)
        batches += [concat(pieces)] if (pieces := list(source.pieces(encoder))) else []
        profile.add(encoder.profile, "a later part")
    schema = schema or Schema.from_json(profile.schema(profile.natural_task(), None, None).to_json())
    parts = [prepare.features(batch, schema) for batch in batches]
    x = np.vstack([part.toarray() if hasattr(part, "toarray") else part for part in parts])
    return Read(x, schema, profile.remarks(schema), profile)
