"""Does looking back help? `evaluate` runs policies; `grade` and `compare` score saved responses."""
