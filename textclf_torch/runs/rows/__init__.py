"""The rows that a command works on: reading them, splitting them and identifying them."""
