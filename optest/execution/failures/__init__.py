"""The typed failures of each check, and the reasons for its skips."""
