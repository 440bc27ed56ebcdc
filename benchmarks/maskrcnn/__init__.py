"""Mask R-CNN R50-FPN on COCO 2017."""
