"""Chat model backends for the judges and the suite builder: vLLM, transformers and servers."""
