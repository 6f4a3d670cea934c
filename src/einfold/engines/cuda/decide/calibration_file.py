"""The file in which `einfold calibrate` keeps one GPU model's peaks and fitted constants.

They only rank designs, all of which are correct, so no file can change more than a result's rounding.
"""

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from einfold.core import disk_cache
from einfold.core.stored_files import number_within, read_document, write_atomically
from einfold.engines.cuda.gpu import H100_PEAKS, H100_RATES, Gpu, Peaks

FORMAT, VERSION = "einfold calibration", 1
_MAX_BYTES = 2**16
_FURTHEST_PEAK, _FURTHEST_CONSTANT = 10_000, 100  # as ratios to the defaults
# The exponents shape the model itself, and the general kernel's estimate is too high on purpose.
_NEVER_FITTED = "peak_", "overlap", "idle_share", "lateness_power", "general_"
CONSTANTS = tuple(
    name
    for name, value in H100_RATES._asdict().items()
    if not (any(part in name for part in _NEVER_FITTED) or isinstance(value, tuple))
)


def location(gpu: Gpu) -> Path:
    model = "-".join(re.findall("[a-z0-9]+", gpu.name.lower()))
    return disk_cache.folder() / f"calibration-{model:.100}-{gpu.multiprocessors}sm.json"


def with_constants(gpu: Gpu, constants: Mapping[str, Any]) -> Gpu:
    """The other rates follow from its peaks."""
    return replace(gpu, rates=gpu.peak_rates._replace(**constants))


def calibrated(gpu: Gpu) -> Gpu:
    """With its model's calibration, if there is one. What is wrong with the file is a warning, and costs only that."""
    try:
        return read(gpu) or gpu
    except ValueError as error:
        warnings.warn(f"{error} Calls are planned without it.", RuntimeWarning, stacklevel=1)
        return gpu


def read(gpu: Gpu) -> Gpu | None:
    """None if the model has no file. Raises ValueError for one that cannot be used."""
    path = location(gpu)
    try:
        return _described(gpu, read_document(path, FORMAT, VERSION, _MAX_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if not os.path.exists(path):  # its folder is closed to us, which the kernel cache reports
            return None
        fault = str(error.strerror)
    except ValueError as error:
        fault = str(error)
    raise ValueError(f"The calibration file {path} cannot be used: {fault}. Delete it, or run `einfold calibrate`.")


def write(gpu: Gpu) -> None:
    pairs = ((name, getattr(gpu.rates, name)) for name in CONSTANTS)
    constants = {name: value for name, value in pairs if value != getattr(gpu.peak_rates, name)}
    model = {"gpu": gpu.name, "multiprocessors": gpu.multiprocessors}
    document = {"format": FORMAT, "version": VERSION, **model, "peaks": gpu.peaks._asdict(), "constants": constants}
    disk_cache.make_folder()
    write_atomically(location(gpu), json.dumps(document, indent=2) + "\n")


def peaks_in(record: Any) -> Peaks:
    """Raises ValueError unless the JSON object has each peak, at a value that a GPU could have."""
    if not isinstance(record, dict) or record.keys() != set(Peaks._fields):
        raise ValueError(f"the peaks must be an object with {', '.join(Peaks._fields)}")
    return Peaks._make(_near(name, record[name], usual, _FURTHEST_PEAK) for name, usual in H100_PEAKS._asdict().items())


def _described(gpu: Gpu, document: dict[str, Any]) -> Gpu:
    name, count, constants = (document.get(key) for key in ("gpu", "multiprocessors", "constants"))
    if (name.strip() if isinstance(name, str) else name, count) != (gpu.name, gpu.multiprocessors):
        found = f"{json.dumps(name):.60} with {json.dumps(count):.20} multiprocessors"
        raise ValueError(f'it is for {found}, not for "{gpu.name}" with {gpu.multiprocessors}')
    gpu = gpu.with_peaks(peaks_in(document.get("peaks")))
    if not isinstance(constants, dict):
        raise ValueError("its constants must be an object")
    if unknown := [each for each in constants if each not in CONSTANTS]:
        raise ValueError(f"this einfold has no constant {unknown[0]!r:.40}")
    checked = {key: _near(key, value, getattr(gpu.rates, key), _FURTHEST_CONSTANT) for key, value in constants.items()}
    return with_constants(gpu, checked)


def _near(name: str, value: Any, usual: float, ratio: float) -> float:
    return number_within(name, value, usual / ratio, usual * ratio)
