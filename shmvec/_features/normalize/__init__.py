"""The running statistics behind the normalisers."""
