"""Decisions about limits, as pure functions of measurements."""
