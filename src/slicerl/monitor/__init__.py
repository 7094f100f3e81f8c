"""What a run shows of itself: metrics, progress, trackers, alarms and the report."""
