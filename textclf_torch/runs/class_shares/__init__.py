"""The shares command: estimate how common each class is in a corpus."""
