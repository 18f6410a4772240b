"""From images to detections, and models to and from files."""
