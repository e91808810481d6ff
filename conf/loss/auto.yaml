name: auto
_target_: null  # of loss=custom: a class or a function; any other key is an argument of it
