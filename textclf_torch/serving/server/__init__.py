"""The HTTP server: its messages, its guards, the FastAPI app and the process that runs it."""
