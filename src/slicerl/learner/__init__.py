"""The learner's controller, its engine on each host, and the packing between them."""
