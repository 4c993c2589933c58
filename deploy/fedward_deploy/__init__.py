"""The `fedward` command and simulations."""

from fedward.startup import refuse_windows

refuse_windows()  # the Python API starts here too
