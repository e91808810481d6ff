model: multilingual
