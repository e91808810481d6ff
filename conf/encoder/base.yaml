model: base
