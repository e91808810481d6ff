defaults:
  - shared/reading@data
  - _self_

model: null  # a run's folder, or its model/
input: null  # a file, a folder, a glob or a list; - reads lines from standard input
output: null  # a CSV file; null is standard output
id_column: null  # a column of the input to copy to the output
top_k: null  # add the k likeliest labels and their probabilities
probabilities: false  # add every label's probability
min_confidence: null  # leave `predicted` empty below this confidence
data:
  streaming: true  # always: rows are read, labelled and written a batch at a time
trainer:
  device: auto  # cpu, cuda or cuda:N
