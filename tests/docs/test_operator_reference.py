from pathlib import Path

from docs import operator_reference


def test_the_page_is_up_to_date():
    saved = Path(operator_reference.__file__).with_name("operators.md").read_text(encoding="utf-8")
    assert saved == operator_reference.page(), "run `make operators`"
