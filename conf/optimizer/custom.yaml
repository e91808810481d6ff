name: custom
# Every key except lr and schedule is passed to the custom optimizer's class as an argument. These
# nulls remove our own defaults, which that class may not accept.
momentum: null
lazy: null
tolerance: null
