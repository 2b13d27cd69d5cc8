"""PopART: a builder of ONNX models, and sessions that run and train them on the engine."""
