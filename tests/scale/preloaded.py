"""Imported by the fork server, so that the processes it starts have no start-up to pay for."""

import os
import tempfile
from pathlib import Path

import torch

import textclf_torch.runs.fitting
import textclf_torch.runs.training

# A pool of threads would not survive the fork.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

features = textclf_torch.TextVectorizer(n_buckets=16)
model = textclf_torch.TextClassifier(features=features, optimizer="adam", epochs=20, C=0.1)
with tempfile.TemporaryDirectory() as scratch:
    model.fit_stream([(["a b", "c d", "e f"], [0, 1, 2])], scratch=Path(scratch)).predict(["a"])
