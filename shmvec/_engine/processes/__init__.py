"""Starting, watching and ending the template and the workers."""
