"""One module for each command: its `SUMMARY`, `add_arguments`, `run` and `refusal`."""

FAILED, BAD_INPUT, COULD_NOT_TELL, INTERRUPTED = 1, 2, 3, 130  # exit codes
