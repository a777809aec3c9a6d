import pytest

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError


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
