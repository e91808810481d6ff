defaults:
  - shared/reading@data
  - _self_

model: null  # a run's folder, or its model/
input: null  # a file, a folder, a glob or a list; - reads lines from standard input
output: null  # a .csv, .tsv, .jsonl, .parquet or .xlsx file; null is CSV on standard output
overwrite: false  # replace the output even if it is not an earlier output of predict
id_column: null  # a column of the input to copy to the output
keep_columns: false  # write all the input's columns, then ours
top_k: null  # add the k likeliest labels and their probabilities
probabilities: false  # add every label's probability
min_confidence: null  # leave `predicted` empty below this confidence; null is the model's own, and 0 answers all
data:
  streaming: true  # always: rows are read, labelled and written a batch at a time
trainer:
  device: auto  # cpu, cuda or cuda:N
encoder:
  model: null  # the new place of an encoder's folder that has moved since training
