"""Worker processes, which confine a crash, a hang or a corrupted device to one job."""
