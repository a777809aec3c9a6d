"""JSON documents with a few of their parts removed or replaced."""

import json

from hypothesis import strategies as st

ODD = (
    None,
    True,
    -1,
    0,
    2.5,
    1e300,
    10**30,
    "",
    "x",
    "1e308",
    "-5",
    "9999-12-31T00:00:00Z",
    [],
    [1],
    {},
    {"a": 1},
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def mutated(draw, document):
    document = json.loads(json.dumps(document))
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from(list(places(document))))
        if draw(st.integers(0, 4)):
            parent[key] = json.loads(json.dumps(draw(st.sampled_from(ODD))))
        else:
            del parent[key]
    return document
