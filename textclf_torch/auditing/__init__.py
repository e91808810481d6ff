"""Audit a data set: wrong labels, duplicates, confused classes, drift, and what to label next."""
