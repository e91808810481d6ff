"""The trainer, and what it reports to and saves."""
