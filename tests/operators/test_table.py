"""The docs list the operators as the registry has them."""

from tests.operators.table import PAGE, fresh_page


def test_the_table_of_operators_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == fresh_page(), "run python -m tests.operators.table"
