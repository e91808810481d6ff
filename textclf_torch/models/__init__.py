"""The one `nn.Linear`, what each model name means, and the closed forms."""
