"""The predict command."""
