"""The driver of a job, and its steps: admit, place, build, boost, score. They run in the caller's process."""
