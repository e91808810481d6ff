"""The audit's checks: suspect labels, duplicates, confused classes, drift and texts to label."""
