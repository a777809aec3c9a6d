"""What gpuplan reads, writes and needs on Kubernetes, from the integration and the Helm chart."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from pathlib import Path

import yaml

from gpuplan.integrations import kubernetes
from gpuplan.integrations.kubernetes import rights, services, spot
from gpuplan.integrations.kubernetes.autoscalers import Autoscaler, ScaledObject
from gpuplan.integrations.kubernetes.events import EventReason
from gpuplan.integrations.kubernetes.resources import Right
from gpuplan.integrations.kubernetes.workloads import every_kind
from tools.reference.markdown import attribute_docstrings, blocks, docstring, table

VALUES = Path(__file__).parents[3] / "deploy/helm/gpuplan/values.yaml"


def page() -> str:
    reasons = attribute_docstrings(EventReason)
    needs = {"Always": rights.always(), **rights.of_workloads(), **rights.of_services()}
    return blocks(
        "# Kubernetes reference",
        "[Run on Kubernetes](../guides/kubernetes.md) gives the steps.",
        "## Kinds of job",
        "List the kinds that gpuplan may queue in `kubernetes.kinds`.",
        *(
            f"### {name}\n\nAPI version: `{kind.resource.api_version}`.\n\n{docstring(kind)}"
            for name, kind in every_kind().items()
        ),
        "## Kinds of service",
        "A service's `kind` is one of these, and its `deployment` names the object, whatever the kind.",
        *(f"### {name}\n\n{docstring(kind)}" for name, kind in services.KINDS.items()),
        "## Autoscalers",
        *(f"### {kind.resource.kind}\n\n{docstring(kind)}" for kind in (Autoscaler, ScaledObject)),
        "## Labels and annotations",
        table(["Name", "Meaning"], sorted(own_names())),
        "## Events",
        docstring(EventReason),
        table(["Reason", "Says"], ((f"`{reason}`", reasons[reason.name]) for reason in EventReason)),
        "## Spot nodes",
        table(
            ["Label of a spot node", "Value, in any case"], (map(code, pair) for pair in spot.LABELS.items())
        ),
        table(["Taint that gives notice"], ([code(key)] for key in sorted(spot.NOTICES))),
        "## Rights",
        "The chart grants these for each kind of job and service in its `config`, in every namespace.",
        table(
            ["Kind", "In shadow mode", "With `apply: true`, also"],
            ((name, verbs(each.observe), verbs(each.apply)) for name, each in needs.items()),
        ),
        "## Helm values",
        table(["Value", "Default", "Meaning"], helm_values()),
    )


def code(text: str) -> str:
    """In a table, MkDocs would show the backslash of an escaped bar between backticks."""
    return f"<code>{text.replace('|', '&#124;')}</code>" if "|" in text else f"`{text}`"


def own_names() -> Iterator[tuple[str, str]]:
    """Each constant such as "gpuplan/queue" that has a docstring."""
    for path in Path(kubernetes.__file__).parent.rglob("*.py"):
        for pair in pairwise(ast.parse(path.read_bytes()).body):
            match pair:
                case ast.Assign(value=ast.Constant(str(name))), ast.Expr(ast.Constant(str(text))):
                    if name.startswith("gpuplan/"):
                        yield code(name), text


def verbs(granted: Iterable[Right]) -> str:
    """Such as "list, watch: `nodes`, `pods`"."""
    by_resource, by_verbs = defaultdict(list), defaultdict(list)
    for _, resource, verb in sorted(granted):
        by_resource[resource].append(verb)
    for resource, each in by_resource.items():
        by_verbs[", ".join(each)].append(code(resource))
    return "<br>".join(f"{each}: {', '.join(resources)}" for each, resources in by_verbs.items())


def helm_values() -> Iterator[tuple[str, str, str]]:
    """Each key that has a comment above it, with its default unless its own keys have comments."""
    lines = (text := VALUES.read_text(encoding="utf-8")).splitlines()

    def rows(mapping: yaml.Node, defaults: dict, prefix: str = "") -> Iterator[tuple[str, str, str]]:
        for key, value in mapping.value:
            above = takewhile(lambda line: line.lstrip().startswith("#"), lines[: key.start_mark.line][::-1])
            comment = " ".join(line.lstrip("# ") for line in reversed(list(above)))
            name, default = prefix + key.value, defaults[key.value]
            is_block = isinstance(value, yaml.MappingNode) and not value.flow_style
            inner = list(rows(value, default, f"{name}.")) if is_block else []
            if comment:
                listed = yaml.safe_dump([default], default_flow_style=True, sort_keys=False, width=1000)
                yield code(name), "" if inner else code(listed.strip()[1:-1]), comment
            yield from inner

    return rows(yaml.compose(text), yaml.safe_load(text))
