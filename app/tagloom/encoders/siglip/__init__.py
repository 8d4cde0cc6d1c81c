"""SigLIP and SigLIP 2 at the base size: both towers, built from the published weights as int8 ONNX graphs."""
