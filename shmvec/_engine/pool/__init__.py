"""Who is idle, busy or ready. The pool knows no framework."""
