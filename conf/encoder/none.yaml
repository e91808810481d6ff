# Changes nothing, so that a sweep can compare an encoder with none.
