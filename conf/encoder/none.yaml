model: null  # any sentence encoder, by its Hugging Face id or its folder
revision: null  # a commit, branch or tag; the saved model pins the commit
pooling: null  # mean, cls, max or last; null is as the encoder's files ask
prefix: null  # goes before each text; null is what the encoder needs
max_tokens: 1024  # how much of a long text is read, in windows
precision: auto  # float32 or bfloat16; auto is bfloat16 where the hardware has it
copy: false  # save the encoder's files in model/, which then works offline
