"""One rank of test_missing_ranks.py. Arguments: a config or `stock`, and what befalls the rank."""

import os
import signal
import sys
import time
import zlib  # noqa: F401  Paddle 2.6 breaks it unless it comes first.

import paddle
import paddle.distributed as dist

config, fate = sys.argv[1:]
if fate == "late to join":
    time.sleep(8)
dist.init_parallel_env()
print("has a group", flush=True)
if fate == "late to start":
    time.sleep(35)
model = paddle.nn.Linear(600, 600)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
if config == "stock":
    model, sync = paddle.DataParallel(model), None
else:
    import paddle_qcomm as qcomm

    sync = qcomm.GradSync(model, config, optimizer=optimizer)
for step in range(4):
    if step == 2 and fate.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, fate))
    if step == 2 and fate.startswith("sleeps"):
        time.sleep(float(fate.split()[1]))
    model(paddle.ones([1, 600])).sum().backward()
    if sync:
        sync.wait()
    optimizer.step()
    optimizer.clear_grad()
    if sync:
        sync.step()
dist.all_reduce(done := paddle.ones([1]))
print(f"{int(done.item())} ranks have finished")
