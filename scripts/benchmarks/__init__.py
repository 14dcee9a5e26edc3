"""The benchmarks behind scripts/bench. They borrow the tests' models and mounts."""
