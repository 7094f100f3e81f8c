"""Reads a dataset's problems.

`sources` finds the rows, `formats` parses a file's bytes, and `problems` validates each row.
"""
