"""One `nn.Linear`, the closed forms that fill it, and how its scores become labels."""
