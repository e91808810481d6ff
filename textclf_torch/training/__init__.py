"""Turn settings and labelled rows into a `Model`.

Start at `fit.py`. It checks the settings (`plan.py`), builds the features (`featurizing.py`), calls
the solver, and then tunes the fitted model on held-out rows (`tuning.py`).
"""
