"""The update command: read new and corrected labels, join them to a run's rows, and refit."""
