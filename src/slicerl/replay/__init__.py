"""Which problems are played, and how their groups reach the learner."""
