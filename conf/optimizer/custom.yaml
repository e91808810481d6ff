name: custom
# Any key but lr and schedule is an argument of the class, so our defaults must not reach it.
momentum: null
lazy: null
tolerance: null
