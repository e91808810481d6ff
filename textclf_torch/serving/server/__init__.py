"""Serve a model over HTTP.

`process.py` listens on a port, and runs the FastAPI app of `app.py`. The app parses and checks each
request with `messages.py` and `guards.py`, and `answers.py` computes the response.
"""
