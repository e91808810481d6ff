"""A reader for each file format. `formats.py` chooses the one that a path needs."""
