name: ovr
