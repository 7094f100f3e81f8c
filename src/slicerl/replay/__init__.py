"""The schedule of problems, and the buffer that carries tickets out and groups back."""
