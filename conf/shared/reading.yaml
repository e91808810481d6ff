text: text  # the text column; a list joins several
label: label  # the label column; a list names columns of 0 and 1, or of tags
columns: null  # names for a file with no header row, such as [label,text]
label_separator: null  # between several labels in a cell
multilabel: null  # true or false; null is as the file shows
label_vectors: null  # true if [0, 1] is a 0/1 vector, false if label ids; null is as the file shows
skip_unlabelled: null  # true skips rows with an empty list of labels; null keeps them, and warns
exclude_labels: null  # labels to leave out, such as [unsup]
where: null  # keep the labelled rows that have these values, such as {state:done}
decimal: null  # a point or a comma, in columns of numbers; null is as the file shows
encoding: utf-8  # or cp1252, latin-1, utf-16, gb18030...
encoding_errors: strict  # or replace, for bytes that are not in the encoding
format: auto  # or csv, tsv, json, jsonl, parquet, arrow, xlsx, mbox, fasttext, lines
delimiter: null  # one character, or tab; null is as the file shows
quoting: auto  # or csv, none
quote: '"'  # the character that encloses a CSV cell
sheet: null  # a workbook's sheet, or the key of a JSON object of splits
