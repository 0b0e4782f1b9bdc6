"""The documents as tables of plain text, which the terminal, the page and the files all lay out."""
