"""A run's data in the forms that other tools read, one file per format."""
