"""Label texts with a saved model. Writes one row for each input row, by default as CSV.

    python -m textclf_torch.predict model=DIR input=new.csv output=labelled.csv
    ... data.text=body id_column=ticket     another text column; carry an id along
    ... id_column=text                      keep each text beside its label
    ... keep_columns=true output=out.xlsx   the whole table; or .tsv, .jsonl, .parquet
    ... top_k=3 min_confidence=0.8          runners-up; abstain when unsure
    echo "where is my parcel?" | python -m textclf_torch.predict model=DIR input=-

The run's report shows the coverage and accuracy that each min_confidence gives.
"""

import sys

from textclf_torch.cli import run_command


def main(arguments: list[str] | None = None) -> int:
    return run_command("predict", __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
