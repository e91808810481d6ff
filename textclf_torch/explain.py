"""Show what a saved model has learnt, or why it gives a text its label.

    python -m textclf_torch.explain model=DIR                  each label's strongest terms
    python -m textclf_torch.explain model=DIR 'text=my card was charged twice'
    ... label=billing against=shipping                         why billing beats shipping

The contributions of a text's terms, plus the bias, add up exactly to its score.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("explain", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
