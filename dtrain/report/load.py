"""A report from the JSON that `--json` printed."""

import json
import math
from pathlib import Path

import cattrs

from dtrain.errors import InputError
from dtrain.report.facts import FORMAT_VERSION
from dtrain.report.records import CrossValidationReport, FitReport, Report, SearchReport, SoakReport

_KINDS: dict[str, type[Report]] = {
    each.kind: each for each in (FitReport, CrossValidationReport, SearchReport, SoakReport)
}


def load_report(path: str) -> Report:
    converter = cattrs.Converter()
    converter.register_structure_hook(float, lambda value, _: math.nan if value is None else float(value))
    try:
        fields = json.loads(Path(path).read_bytes())
        if fields["format"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {fields['format']}, which needs a newer dtrain.")
        return converter.structure(fields, _KINDS[fields["kind"]])
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, cattrs.BaseValidationError):
        raise InputError(f"{path} isn't a whole report, as --json prints for fit, cv, tune or soak.") from None
