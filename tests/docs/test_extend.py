"""The pages for developers name files and functions that exist, and their example kind and policy work."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.scheduler.baselines import reserving
from gpuplan.simulation import policies
from tests.docs.pages import ROOT, blocks, spans, tokens
from tests.scheduler.builders import Scene, cluster, started

SOURCE = ROOT / "src/gpuplan"
GUIDE = "docs/guides/extend.md"
NOT_SOURCE_NAMES = {"suspend", "kubernetes.kinds", "GPUPLAN_REFERENCE_DATA"}
_, KIND, POLICY, NAMED_POLICY = blocks(GUIDE, "python")


def quoted(page):
    return [code.content for code in spans(tokens(page), "code_inline")]


def defined_in(path):
    """The module, and all that it and its classes define, by every dotted name that a page may use."""
    names, scopes = set(), [(path.relative_to(SOURCE).with_suffix("").parts, ast.parse(path.read_bytes()))]
    for parts, scope in scopes:
        names |= {".".join(parts[start:]) for start in range(len(parts))}
        for node in scope.body if isinstance(scope, ast.Module | ast.ClassDef) else ():
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.AnnAssign(target=ast.Name(name))
                    | ast.Assign(targets=[ast.Name(name)])
                ):
                    scopes.append(((*parts, name), node))
    return names


@pytest.fixture(scope="module")
def defined():
    return {path.relative_to(SOURCE): defined_in(path) for path in SOURCE.rglob("*.py")}


@pytest.mark.parametrize("page", [GUIDE, "docs/explanation/architecture.md"])
def test_the_files_and_names_exist(page, defined):
    paths = [text for text in quoted(page) if re.fullmatch(r"[\w/]+(/|\.py)", text)]
    names = {text for text in quoted(page) if re.fullmatch(r"[\w.]+", text)} - {*paths, *NOT_SOURCE_NAMES}
    assert paths
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []
    assert names.difference(*defined.values()) == set()


def test_each_name_is_in_the_file_that_the_guide_gives(defined):
    places = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", (ROOT / GUIDE).read_text(encoding="utf-8"))
    assert places
    assert [(name, path) for name, path in places if name not in defined[Path(path)]] == []


def test_the_example_kind_is_complete_and_reads_its_pods():
    scope = {}
    exec(KIND, scope)
    kind = scope["TfJob"]
    assert issubclass(kind, Workload)
    assert not inspect.isabstract(kind)
    spec = {"tfReplicaSpecs": {"Worker": {"replicas": 3, "template": {"spec": {}}}}}
    workload = SimpleNamespace(obj={"spec": spec}, replica_specs=kind.replica_specs)
    assert [(pods.name, pods.count) for pods in kind.pod_sets(workload)] == [("Worker", 3)]


def test_the_example_policy_starts_the_smallest_job_first():
    scope = dict(vars(reserving))
    exec(POLICY, scope)
    named = eval(NAMED_POLICY, vars(policies) | {"baselines": SimpleNamespace(**scope)})
    scene = Scene(cluster()).waits("wide", 8, hours=1).waits("small", 1, hours=1)
    assert list(started(scene.decide(named.policy(None)))) == ["small"]
    assert named.forecaster(None)
