from slicerl.monitor.progress import show_sample

__all__ = ["show_sample"]
