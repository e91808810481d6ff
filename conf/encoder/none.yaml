# This file sets nothing. It lets a sweep include a run with no encoder: -m encoder=none,small
