"""What release 0.1 stored and answered, and how a later answer is held to it."""

import json
import tarfile

import pytest

from tests.compatibility.probes import RELEASE, fields, rows

RECORDED = json.loads((RELEASE / "recorded.json").read_text())


def unpack(folder):
    """Put both installations, `simulated` and `connected`, in a folder."""
    with tarfile.open(RELEASE / "installations.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(folder)
    return folder


def stored_document(installation, name):
    """A document of the table `latest`, read without gpuplan."""
    found = rows(installation / "state" / "gpuplan.db", f"SELECT content FROM latest WHERE name = '{name}'")
    return json.loads(found[0]["content"])["data"]


def assert_holds(new, old, path="value"):
    """Every value in `old` is in `new`, in the same place. Mappings may have gained keys."""
    if isinstance(old, dict):
        assert not (lost := old.keys() - new.keys()), f"{path} has lost {lost}"
        for key, value in old.items():
            assert_holds(new[key], value, f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, value in enumerate(old):
            assert_holds(new[index], value, f"{path}[{index}]")
    else:
        assert new == (pytest.approx(old, rel=1e-13) if isinstance(old, float) else old), path


def assert_keeps_fields(new, old):
    """Every field of `old` is in `new`, with the same type. The values may differ."""
    assert not fields(old) - fields(new)
    assert new.get("version") == old.get("version")
