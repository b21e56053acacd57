"""`aclmpi export`: one client's model as an ONNX file that needs nothing else."""
