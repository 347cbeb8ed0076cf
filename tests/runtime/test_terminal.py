from transformers_cosvq.runtime.terminal import format_table

ROWS = [("name", "size"), ("a", "1"), ("longer", "")]


def test_table_columns_are_left_aligned_by_default():
    assert format_table(ROWS).splitlines() == ["name    size", "a       1", "longer"]


def test_table_columns_can_be_right_aligned():
    assert format_table(ROWS, "lr").splitlines() == ["name    size", "a          1", "longer"]
