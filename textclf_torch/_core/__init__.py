"""Helpers that any subpackage may import: files, labels, devices and checks of values."""
