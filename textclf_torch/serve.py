"""Serve a saved model over HTTP, with a page at / to try it and the API's docs at /docs.

    python -m textclf_torch.serve model=DIR
    curl localhost:8000/predict --json '{"texts": ["where is my parcel?"]}'

With TEXTCLF_TOKEN in the environment, requests need the header Authorization: Bearer TOKEN.
On SIGTERM or Ctrl-C, the server finishes its current requests and exits.
This command needs the package's optional serve extra.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("serve", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
