"""Every setting, declared once. Nothing here imports a heavy library, so `--help` is quick."""
