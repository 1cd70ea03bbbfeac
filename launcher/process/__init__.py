"""Child processes: runs them under the keeper, watches their progress, and guards their build locks."""
