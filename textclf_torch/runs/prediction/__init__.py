"""The predict command.

`command.py` goes from the settings to the files to label. `labeller.py` reads, labels and writes
their rows. `outputs.py` decides whether an output may be replaced or is already up to date.
`scorer.py` offers the same labelling to Ray Data and Spark.
"""
