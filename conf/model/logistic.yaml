name: logistic
class_weight: null  # balanced, or by label, such as {spam:5}
resample: null  # over or under
bias: true  # fit an intercept
variant: multinomial  # of naive_bayes; or binarized, bernoulli, complement
alpha: 1.0  # the smoothing of naive_bayes and nbsvm
metric: accuracy  # or micro_f1, macro_f1: what auto and multilabel thresholds aim at
time_budget: null  # seconds, for auto
max_megabytes: null  # prune and quantize until model/ fits in this many millions of bytes
