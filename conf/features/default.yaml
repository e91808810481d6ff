# Changes nothing, so that a sweep can compare the defaults with a preset.
