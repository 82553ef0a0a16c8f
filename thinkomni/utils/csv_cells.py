"""Escape CSV cells that a spreadsheet would evaluate as formulas."""

from thinkomni.utils.printable import escape_unprintable


def escape_csv_cell(cell: object, reversible: bool = False) -> object:
    """Prefix formula-like text with an apostrophe. If `reversible`, `removeprefix("'")` always restores `cell`."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula or (reversible and cell.startswith("'")) else cell


def escape_printable_cell(cell: object) -> object:
    """Also escape the characters that cannot be printed or encoded."""
    return escape_csv_cell(escape_unprintable(cell)) if isinstance(cell, str) else cell
