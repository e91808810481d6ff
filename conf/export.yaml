model: null  # a run's folder, or its model/
output: null  # the folder to write; an earlier export there is replaced
overwrite: false  # replace an earlier export even if its files were edited
