"""Tables of text, as Markdown and on the console."""

from aclmpi.app.console import Console
from aclmpi.reports.table import Table

TABLE = Table.from_records(
    [
        {"name": "a|b", "unused": "", "score": "+1.5", "groups": "1"},
        {"name": "two\nlines", "unused": "", "score": "", "groups": "20"},
    ]
)


def test_markdown_keeps_each_cell_in_its_column():
    assert TABLE.without_empty_columns().markdown().splitlines() == [
        "| name | score | groups |",
        "| --- | --- | --- |",
        r"| a\|b | +1.5 | 1 |",
        "| two lines |  | 20 |",
    ]


def test_the_console_aligns_numbers_to_the_right_and_names_to_the_left(capsys):
    table = Table(["name", "score", "groups"], [["a", "1", "1"], ["b", "-20.5", "20"]])
    Console.silent().show_table(table)
    assert capsys.readouterr().out == ""
    Console(active=True, in_notebook=True).show_table(table)
    assert capsys.readouterr().out.strip().splitlines()[2:] == [
        "a          1   1",
        "b      -20.5   20",
    ]
