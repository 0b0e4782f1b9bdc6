"""One table, before any format."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Table:
    name: str
    """Of its files. Table numbers are the paper's."""
    title: str
    header: list[str]
    """Empty for a list of facts."""
    rows: list[list[str]]
    """A table with none is left out."""
    text_columns: int = 1
    """How many columns on the left hold words. The rest hold numbers."""
    note: str = ""

    def without(self, columns: list[str]) -> Table:
        return self.select([index for index, name in enumerate(self.header) if name not in columns])

    def select(self, columns: list[int]) -> Table:
        """They must include all that hold words."""
        header, *rows = [[row[index] for index in columns] for row in (self.header, *self.rows)]
        return replace(self, header=header, rows=rows)
