from gpuplan.model.wording import counted


def test_a_noun_agrees_with_the_number_as_it_is_shown():
    shown = [counted(count, "GPU-hour") for count in (0.2, 0.9, 1, 1.3, 1200)]
    assert shown == ["0 GPU-hours", "1 GPU-hour", "1 GPU-hour", "1 GPU-hour", "1,200 GPU-hours"]
