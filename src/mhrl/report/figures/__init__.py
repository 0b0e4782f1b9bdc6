"""The report's figures. They keep the paper's numbers."""
