from slicerl.monitor.progress import describe_evaluation, print_summary

__all__ = ["describe_evaluation", "print_summary"]
