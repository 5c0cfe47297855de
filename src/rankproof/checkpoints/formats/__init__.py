"""One reader per format. Each fills in the same description: tensors, boxes, and where their bytes lie."""
