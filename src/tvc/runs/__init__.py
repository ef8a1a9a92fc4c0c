"""Running a command over many problems: the folder, resuming, Ray, scoring and reports."""
