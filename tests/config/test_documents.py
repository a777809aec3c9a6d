import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplan.config.problem_file import load_problem
from gpuplan.config.settings import Settings
from gpuplan.model.errors import InputError

CONFIGS = Path(__file__).parents[2] / "configs"
EXAMPLES = {
    "example.yaml": Settings.load,
    "rules.yaml": load_problem,
    "scenarios/mixed-control.json": load_problem,
}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("twice.json", '{"nodes": [{"name": "n", "gpus": 8, "gpus": 4}]}', "'gpus' is given twice"),
        ("twice.yaml", "nodes: [{name: n, gpus: 8, gpus: 4}]", "'gpus' is given twice"),
        ("huge.json", '{"step_minutes": ' + "9" * 5000 + "}", "5000 digits"),
        ("pasted.json", '{\n"nodes":\xa0[]}', "Line 2 has a no-break space"),
        ("pasted.yaml", "state_dir:\xa0here\nnodes:\n  - {name: n, gpus: 8}", "Line 1 has a no-break space"),
        ("empty.yaml", "nodes: [{name: n, gpus: 8}]\nstep_minutes:", "step_minutes: is empty"),
    ],
    ids=lambda value: value[:12],
)
def test_a_slip_is_named_with_its_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        Settings.load(tmp_path / name)


def settings_from(folder, text, name="gpuplan.yaml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Settings.load(folder / name)


def with_tabs(text):
    return re.sub(r"(?m)^(  )+", lambda indent: "\t" * (len(indent[0]) // 2), text)


RESAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "tabs to indent": lambda text: with_tabs(text).encode(),
    "tabs after keys": lambda text: text.replace(": ", ":\t").encode(),
    "spaces inside quotes": lambda text: re.sub(r'"(.*?)"', r'" \1 "', text).encode(),
    "capital keys": lambda text: re.sub(r'\w+"?:', lambda key: key[0].upper(), text).encode(),
    "capital choices": lambda text: re.sub("training|drained", lambda word: word[0].title(), text).encode(),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_saved_another_way_reads_the_same(tmp_path, name, resave):
    path, text = tmp_path / Path(name).name, (CONFIGS / name).read_text()
    path.write_text(text)
    expected = EXAMPLES[name](path)
    path.write_bytes(resave(text))
    assert EXAMPLES[name](path) == expected


@pytest.mark.parametrize("name", ["no", "ON", "007", "0x1F", "6214e9", "12:30", "1.10", "2026-03-01", "1,5"])
def test_a_name_stays_as_written(tmp_path, name):
    assert settings_from(tmp_path, f"nodes:\n- name: {name}\n  gpus: 8").nodes[0].name == name


def test_a_name_that_json_takes_for_a_number_stays_as_written(tmp_path):
    settings = settings_from(tmp_path, '{"nodes": [{"name": 6214e9, "gpus": 8.0}]}', "gpuplan.json")
    assert (settings.nodes[0].name, settings.nodes[0].gpus) == ("6214e9", 8)


def test_decimal_commas_empty_headings_and_any_letter_case_are_understood(tmp_path):
    settings = settings_from(
        tmp_path,
        """
        Nodes: [{name: n, Names: [a, b], gpus: 8}]
        pools:
          - price: 2,10
            speed: 0,125
            manager: Slurm
        Slurm:
        services:
        planning:
        billing: {time_zone: europe/berlin}
        """,
    )
    assert (settings.pools[0].price, settings.pools[0].speed) == (2.1, 0.125)
    assert (settings.nodes[0].count, settings.pools_of("slurm"), settings.services) == (2, ("default",), ())
    assert settings.billing.time_zone == "Europe/Berlin"


def test_a_file_of_version_1_may_use_the_keys_of_version_2(tmp_path):
    text = "version: 1\nnodes: [{name: n, gpus: 8}]\nplanning: {preempt_for_jobs: no, max_stops_per_day: 2}"
    planning = settings_from(tmp_path, text).planning
    assert (planning.preempt_for_jobs, planning.max_stops_per_day) == (False, 2)


def test_aliases_may_be_merged_and_overridden(tmp_path):
    text = "nodes: [&a {name: a, gpus: 8}, &b {<<: *a, name: b}, {<<: *b, name: c, gpus: 4}]"
    assert [node.gpus for node in settings_from(tmp_path, text).nodes] == [8, 8, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("servces: []", "did you mean 'services'?"),
        ("planning: {horizon-hours: 4}", "planning: unknown key 'horizon-hours'; did you mean 'horizon_h"),
        ("services: [{metrics: {modle: a}}]", "services[0].metrics: unknown key 'modle'; did you mean 'mod"),
        ("horizon_hours: 4", "indent it under 'planning'"),
        ("version: 3", "version: this gpuplan reads versions 1 to 2; upgrade it"),
        ("version: 0", "version: this gpuplan reads versions 1 to 2"),
        ("planning: {max_stops_per_day: 0}", "planning.max_stops_per_day: Input should be greater"),
        ("NODES: []", "'nodes' is given twice"),
        ("pools: [{price: 1,5}]", "write decimals with a point"),
        ("pools:\n- price: 1,500", "pools[0].price: a comma may mark decimals or thousands"),
        ("pools: {price: 1}", "pools: must be a list"),
        ("web:\n  port: 1\n\thost: a", "Line 4 is indented with a tab"),
        ("maintenance: [{name: m, start: 2026-03-01 09:00}]", "start: has no time zone"),
        ('state_dir: "a\\0"', "state_dir: 'a\\x00' is not a usable path"),
    ],
)
def test_a_mistake_gets_its_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settings_from(tmp_path, "nodes: [{name: n, gpus: 8}]\n" + text)


def doubling(pattern):
    return "k0: &k0 {a: b}\n" + "".join(
        f"k{n + 1}: &k{n + 1} {pattern.replace('@', f'*k{n}')}\n" for n in range(60)
    )


BEYOND_LIMITS = {
    "large.yaml": (lambda: "#" * 32_000_001, "32 MB"),
    "deep.yaml": (lambda: "nodes: " + "[" * 1_000_000, "32 levels"),
    "deep.json": (lambda: "[" * 33 + "]" * 33, "32 levels"),
    "deeper.json": (lambda: "[" * 1_000_000, "32 levels"),
    "long.json": (lambda: "[" + "0," * 3_000_000 + "0]", "3,000,000 keys and values"),
    "aliases.yaml": (lambda: doubling("[@, @]"), "3,000,000 keys and values"),
    "merges.yaml": (lambda: doubling("{<<: [@, @]}"), "3,000,000 keys and values"),
    "endless.yaml": (lambda: "nodes: &a [*a]", "3,000,000 keys and values"),
    "nodes.yaml": (lambda: "nodes:" + "\n- {name: n, gpus: 8, count: 10000}" * 11, "100,000"),
}


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_a_file_beyond_a_limit_is_refused(tmp_path, name):
    make, limit = BEYOND_LIMITS[name]
    with pytest.raises(InputError, match=f"over the limit of {limit}"):
        settings_from(tmp_path, make(), name)


DEBRIS = st.binary(max_size=3) | st.sampled_from(
    [
        *(bytes([mark]) for mark in b"\t\n\"'[]{},:-&*!|>#%?=~"),
        *b"null true -1 0 1e999 NaN 99999999999999999999 [] {}".split(),
        *b"<<: *a &a !!set !!binary !!int \\ud800".split(),
    ]
)


@pytest.mark.parametrize("name", EXAMPLES)
@given(data=st.data())
def test_a_damaged_file_gives_a_result_or_an_error_that_names_it(tmp_path_factory, name, data):
    pieces = re.split(rb"([\w.]+)", re.sub(rb"#.*", b"", (CONFIGS / name).read_bytes()))
    for index, debris in data.draw(st.lists(st.tuples(st.integers(0, len(pieces) - 1), DEBRIS), max_size=3)):
        pieces[index] = debris
    path = tmp_path_factory.getbasetemp() / f"damaged-{Path(name).name}"
    path.write_bytes(b"".join(pieces))
    try:
        assert EXAMPLES[name](path).nodes
    except InputError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ("time_zone: berlin", "time_zone: is not a time zone. Is it Europe/Berlin?"),
        ("served: most%", "served: must be a percentage such as 99.5%"),
    ],
)
def test_a_wrong_value_of_a_service_gets_advice(tmp_path, slip, advice):
    text = f"nodes: [{{name: n, gpus: 8}}]\nservices: [{{name: chat, max_gpus: 4, swap_cap: 2, {slip}}}]"
    with pytest.raises(InputError, match=re.escape(advice)):
        settings_from(tmp_path, text)
