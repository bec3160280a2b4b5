"""Saves and resumes our state beside the Trainer's, so that a kill costs no checkpoint."""
