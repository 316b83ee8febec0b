"""What every CSV file must mind."""

from typing import Any


def never_a_formula(value: Any) -> Any:
    """Text that a spreadsheet would run gets a leading quote. Anything else stays as it is."""
    runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if runs else value
