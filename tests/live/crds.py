"""The real definitions of other projects' resources, from the reference data."""

import gzip

import yaml

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def install(cluster, reference_data, *projects):
    """Each project is a folder of data/crds, such as "kueue". What is installed already stays."""
    known = {definition["metadata"]["name"] for definition in cluster.call("GET", DEFINITIONS)["items"]}
    for path in (p for project in projects for p in (reference_data / "data/crds" / project).glob("*.gz")):
        group, _, plural = path.name.removesuffix(".yaml.gz").partition("_")
        if f"{plural}.{group}" not in known:
            cluster.call("POST", DEFINITIONS, yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
