"""Training several detectors on equal terms, and saying which differences are real."""
