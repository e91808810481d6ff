"""A reader for each file format. `request.py` has their interface, and `formats.py` lists them."""
