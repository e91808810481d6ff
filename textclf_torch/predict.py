"""Label texts with a saved model. Writes one row for each input row, by default as CSV.

    python -m textclf_torch.predict model=DIR input=new.csv output=labelled.csv
    ... data.text=body id_column=ticket     name the text column; copy an id column to the output
    ... id_column=text                      keep each text beside its label
    ... keep_columns=true output=out.xlsx   copy every column; also .tsv, .jsonl or .parquet
    ... top_k=3 min_confidence=0.8          add the 3 likeliest labels; abstain when unsure
    ... 'input=raw/*.jsonl.zst' output=out/ one output per file; reruns skip finished files
    ... keep=good min_confidence=0.9        write only the rows predicted as this label
    echo "where is my parcel?" | python -m textclf_torch.predict model=DIR input=-

To choose min_confidence, see the training run's report. For each value, it shows the share of rows
that still get a label, and their accuracy.
"""

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("predict", __doc__, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
