"""The episode browser: a local site that leads from any cell to its episodes."""
