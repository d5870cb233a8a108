"""The saved state of a fit in progress, from which a later fit can resume."""

from __future__ import annotations

import json
import os
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import xgboost

from dtrain.errors import InputError, listing
from dtrain.system import gpu
from dtrain.system.atomic import replacing

FORMAT_VERSION = 1
History: TypeAlias = dict[str, dict[str, list[float]]]  # by evaluation set and metric, as in XGBoost


@dataclass(frozen=True)
class Progress:
    """All that is needed to resume a fit from the end of a round."""

    rounds: int
    booster: bytes = field(repr=False)  # pickled, which unlike a saved model keeps its configuration
    history: History = field(repr=False)

    def load_booster(self) -> xgboost.Booster:
        """Unpickle the booster for the CPU. A rank can't do this itself, since a copy would broadcast to its peers."""
        with xgboost.config_context(verbosity=0):  # a booster from a GPU warns on a host that has none
            booster: xgboost.Booster = pickle.loads(self.booster)
            gpu.configure(booster, on_gpu=False)
        return booster


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    data: str  # a digest of the training and evaluation rows, and their schema
    params: dict[str, Any] = field(repr=False)

    @property
    def rounds(self) -> int:
        return self.progress.rounds

    def check(self, data: str, params: dict[str, Any]) -> None:
        """Raise unless the data and parameters are those of the fit that made this checkpoint."""
        if changed := sorted(name for name in params | self.params if params.get(name) != self.params.get(name)):
            was = ", ".join(f"{name}={self.params.get(name)}" for name in changed)
            raise InputError(f"Can't resume: {listing(changed)} changed. The checkpoint has {was}.")
        if data != self.data:
            raise InputError("Can't resume: the data isn't the same as when the checkpoint was made.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a ZIP of JSON and XGBoost's own formats. It holds no pickle, so loading it runs no code."""
        progress = self.progress
        booster = progress.load_booster()
        facts = {"format": FORMAT_VERSION, "data": self.data, "params": self.params}
        facts |= {"rounds": progress.rounds, "history": progress.history}
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr("checkpoint.json", json.dumps(facts))
            archive.writestr("config.json", booster.save_config())
            archive.writestr("model.ubj", bytes(booster.save_raw("ubj")))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Checkpoint:
        try:
            with zipfile.ZipFile(Path(path).expanduser()) as archive:
                facts = json.loads(archive.read("checkpoint.json"))
                if facts["format"] > FORMAT_VERSION:
                    raise ValueError("a newer dtrain wrote it")
                booster = xgboost.Booster(model_file=bytearray(archive.read("model.ubj")))
                booster.load_config(archive.read("config.json").decode())
            progress = Progress(facts["rounds"], pickle.dumps(booster), facts["history"])
            return cls(progress, facts["data"], facts["params"])
        except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Can't read the checkpoint {path}: {error}") from None
