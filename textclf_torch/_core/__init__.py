"""Building blocks that every layer may import: files, labels, devices and checks of values."""
