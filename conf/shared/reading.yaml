text: text  # the text column; a list joins several
label: label  # the label column; a list names 0/1 columns
columns: null  # names for a file with no header row, such as [label,text]
label_separator: null  # between several labels in a cell
multilabel: null  # true or false; null is as the file shows
encoding: utf-8  # or cp1252, latin-1, utf-16, gb18030...
format: auto  # or csv, tsv, json, jsonl, parquet, xlsx, fasttext, lines
delimiter: null  # one character, or tab; null is as the file shows
quoting: auto  # or csv, none
sheet: null  # a workbook's sheet
