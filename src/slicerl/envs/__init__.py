"""Tasks: what one must offer, and the data, graders and games that come with slicerl."""
