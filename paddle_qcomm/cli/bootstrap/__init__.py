"""The folder that `qcomm run` puts on PYTHONPATH. It may hold nothing else."""
