"""Speed, memory and endurance, measured on real processes. See docs/performance.md."""
