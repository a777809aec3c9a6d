from gpuplan.model.units import HOUR, MINUTE
from gpuplan.storage.control import Loan, note_control, read_control

LENDING, AT_PEAK, SHADOWED = Loan(True, 8, 2, 2, 6, 4), Loan(True, 8, 8, 8), Loan(False, 8, 2, 2)


def spans(engine, settings, seen):
    """Each span's first and last minute, whether it was applied, and the GPU-minutes lent."""
    latest = 0
    for minute, loan in seen:
        lent, latest = loan.lent * max(minute - latest, 0) * MINUTE, max(minute, latest)
        note_control(engine, settings, "real", minute * MINUTE, {"chat": loan}, {"chat": lent})
    rows = read_control(engine, "real").query("until > since").itertuples()
    return [(r.since / MINUTE, r.until / MINUTE, r.applied, r.lent_gpu_seconds / MINUTE) for r in rows]


def test_cycles_of_one_step_share_a_span_until_the_holding_changes(engine, settings):
    seen = [(0, AT_PEAK), (1, LENDING), (2, Loan(True, 8, 2, 2, 6, 1)), (10, LENDING), (20, AT_PEAK)]
    assert spans(engine, settings, seen) == [(0, 10, True, 4 + 1 + 8 * 4), (10, 20, True, 0)]


def test_what_is_lent_in_different_steps_is_kept_apart(engine, settings):
    seen = [(minute, LENDING) for minute in (20, 29, 31, 40, 50)]
    assert spans(engine, settings, seen) == [(20, 29, True, 36), (29, 31, True, 8), (31, 50, True, 76)]


def test_no_span_covers_a_change_of_mode_or_a_silence(engine, settings):
    seen = [(0, LENDING), (5, LENDING), (6, SHADOWED), (9, SHADOWED), (10, LENDING), (56, LENDING)]
    assert spans(engine, settings, seen) == [(0, 5, True, 20), (6, 9, False, 0)]


def test_a_clock_that_stands_or_goes_back_counts_nothing_twice(engine, settings):
    seen = [(minute, LENDING) for minute in (0, 10, 10, 4, 8, 12)]
    assert spans(engine, settings, seen) == [(0, 12, True, 48)]


def test_the_simulated_clusters_spans_are_not_a_real_ones(engine, settings):
    note_control(engine, settings, "synthetic", HOUR, {"chat": LENDING}, {})
    assert (len(read_control(engine, "synthetic")), len(read_control(engine, "real"))) == (1, 0)
