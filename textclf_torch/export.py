"""Export a saved model to ONNX, as a folder that needs only onnxruntime and tokenizers.

    python -m textclf_torch.export model=DIR output=exported
    echo "where is my parcel?" | python exported/predict.py
    python -m textclf_torch.export model=DIR output=exported precision=int8

The export is kept only if it agrees with the model on sample texts. With precision=int8, the
model's encoder is then quantized, and the command prints the share of predictions that this
leaves unchanged. This command needs the package's optional export extra.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("export", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
