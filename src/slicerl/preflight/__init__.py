"""`slicerl check`: what would fail a run, found before anything is reserved."""
