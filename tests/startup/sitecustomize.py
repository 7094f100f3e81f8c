"""Python runs this in each process that the tests start, since conftest.py puts it on the path."""

import gc

# Those processes mostly import and trace, and collections would take an eighth of that time.
gc.set_threshold(100_000, 50, 100)
