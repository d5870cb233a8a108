"""Runs in the caller's process: connect, place, drive one fit, release."""
