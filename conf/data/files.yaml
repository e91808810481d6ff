name: files
train: null  # a file, a folder of classes, a glob or a list; null is the bundled sample
validation: null  # labelled rows for early stopping, thresholds and sweeps
test: null  # the labelled rows to score: a file, a folder of classes, a glob or a list
train_labels: null  # a file with a label on each line, if data.train has only texts
validation_labels: null  # likewise for data.validation
test_labels: null  # a file with a label on each line, if data.test has only texts
test_size: 0.2  # held out when there is no data.test; 0 trains on every row
validation_size: null  # the share of training rows to hold out for validation
split_seed: 0  # moves the held-out rows and the folds
group_duplicates: true  # copies of a text stay on one side of every split
min_class_rows: 5  # with fewer rows in the typical class, all rows train and none is held out
group: null  # a column, such as the author, whose rows stay together in splits and intervals
time: null  # a column of dates or numbers; the latest rows are held out
time_format: null  # how the times are written, such as %d%m%Y, or number; null is as the file shows
weight: null  # a column of row weights, for the fit and all that is tuned
streaming: false  # keep memory flat, whatever the corpus's size
scratch: null  # where streaming keeps its counts; null is the run folder
archive: null  # data=newsgroups: a local 20news-bydate.tar.gz
strip: true  # data=newsgroups: remove headers, footers and quotes
