"""Small training jobs that tests check and benchmarks measure."""
