"""Trains and saves every step. Arguments: the ranks of a site, the output, and any checkpoint."""

import sys

import paddle.distributed as dist
from weight_jobs import Small, job, of, train

dist.init_parallel_env()
shards, output, *checkpoint = sys.argv[1:]
options = job(1, "split_param", sharding_parallel_degree=int(shards), output_dir=output)
options.update(make_model=of(Small, odd=()), save_strategy="steps", save_steps=1, max_steps=9)
if shards == "1":
    options = {key: value for key, value in options.items() if "shard" not in key}
train({"diloco": {"local_steps": 4}}, options, *checkpoint)
