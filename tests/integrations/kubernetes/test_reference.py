"""The generated reference leaves out whatever lacks a comment or a docstring, so nothing may lack one."""

import re
from pathlib import Path

import yaml

from gpuplan.integrations import kubernetes
from tools.reference.pages.kubernetes import VALUES, helm_values, own_names


def test_every_helm_value_is_explained():
    explained = {name.strip("`").partition(".")[0] for name, *_ in helm_values()}
    assert explained == yaml.safe_load(VALUES.read_text()).keys()


def test_every_label_and_annotation_is_explained():
    source = "".join(path.read_text() for path in Path(kubernetes.__file__).parent.rglob("*.py"))
    assert {name.strip("`") for name, _ in own_names()} == set(re.findall(r'"(gpuplan/[\w-]+)"', source))
