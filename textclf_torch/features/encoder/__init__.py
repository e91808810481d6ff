"""A frozen pretrained sentence encoder as a block of features."""
