"""The transport of local processes: the caller's end, the template, and the workers."""
