from itertools import pairwise

import pytest

from gpuplan.integrations.chunked_reads import read_in_chunks
from gpuplan.model.errors import OutageError
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK


def source(widest):
    asked = []

    def read(since, until):
        asked.append((since, until))
        if until - since > widest(since):
            raise OutageError("too wide")
        return since, until

    return read, asked


@pytest.mark.parametrize("widest", [WEEK, DAY, 2 * HOUR, 15 * MINUTE])
def test_the_chunks_cover_the_span_with_few_refusals(widest):
    read, asked = source(lambda _: widest)
    spans = [span for _, span in read_in_chunks(read, 0, 4 * WEEK, 10 * MINUTE)]
    assert (spans[0][0], spans[-1][1]) == (-10 * MINUTE, 4 * WEEK)
    assert {earlier[1] - later[0] for earlier, later in pairwise(spans)} == {10 * MINUTE}
    assert len(asked) - len(spans) <= 5 + len(spans) / 8


def test_chunks_grow_again_after_a_busy_day():
    read, _ = source(lambda since: HOUR if since < DAY else WEEK)
    ends = [end for end, _ in read_in_chunks(read, 0, 4 * WEEK, 0)]
    assert max(later - earlier for earlier, later in pairwise(ends)) == DAY


@pytest.mark.parametrize(("span", "queries"), [(MINUTE, 1), (4 * WEEK, 6)])
def test_a_source_that_is_down_is_soon_given_up(span, queries):
    read, asked = source(lambda _: 0)
    with pytest.raises(OutageError):
        next(read_in_chunks(read, 0, span, 10 * MINUTE))
    assert len(asked) == queries
