"""Timers: sampling, stopping rules and statistics."""
