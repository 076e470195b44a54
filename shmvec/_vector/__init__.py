"""The Gymnasium front end."""
