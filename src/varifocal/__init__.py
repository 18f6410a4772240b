"""Dense object detection with fast, exact Focal and Varifocal losses."""
