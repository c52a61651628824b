"""Speed, beside stated baselines. `python -m benchmarks --help` lists them."""
