"""The generated pages say what the code says today."""

import pytest

from tools.reference import generated, page_names


@pytest.mark.parametrize("name", page_names())
def test_a_generated_page_is_up_to_date(name):
    [(path, text)] = generated(name)
    assert path.read_text(encoding="utf-8") == text, "Run `make reference`."
