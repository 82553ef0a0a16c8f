"""Export a checkpoint as a bundle: GPTQ quantisation, ONNX graphs and parity checks."""
