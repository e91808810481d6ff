positive: null  # the class that a threshold or a target is for; 0/1, true/false and yes/no need none
threshold: null  # the probability from which it is predicted
target_precision: null  # tune the threshold on held-out training rows to reach this
target_recall: null  # or to reach this recall
target_accuracy: null  # abstain below the confidence at which held-out answers reach this accuracy
calibrate: false  # fit the probabilities to held-out training rows
