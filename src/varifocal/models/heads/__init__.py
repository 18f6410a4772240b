"""The detectors' heads, one to a file, and the parts that they share."""
