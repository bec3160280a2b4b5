"""A user's own sitecustomize. It lets PaddleFormers' bf16 job run on the test device.

It also marks each step in the device's trace, and writes a digest of the weights at the end.
A rank is killed as it opens, renames or deletes a file that matches the pattern `KILL_AT`.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace


def widen_inputs(layer, inputs):
    """Some models round their embeddings to the weights' dtype."""
    is_bf16 = [str(getattr(value, "dtype", "")).endswith("bfloat16") for value in inputs]
    return tuple(value.astype("float32") if cast else value for value, cast in zip(inputs, is_bf16))


def adapt_trainer():
    import cpu_stand_ins
    from paddle.distributed.fleet.utils import tensor_fusion_helper
    from paddleformers.trainer import Trainer, TrainerCallback
    from paddleformers.utils import moe_hybrid_parallel_optimizer

    folder, rank = Path(os.environ["TESTDEV_TRACE"]), os.environ["PADDLE_TRAINER_ID"]

    class Marks(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            with (folder / f"trace.{rank}").open("a") as trace:
                print("step - 0", file=trace)

        def on_train_end(self, *args, model, **kwargs):
            weights = b"".join(weight.numpy().tobytes() for weight in model.parameters())
            (folder / f"weights.{rank}").write_text(hashlib.sha256(weights).hexdigest())

    def train(trainer, *args, stock=Trainer.train, **kwargs):
        for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
            cpu_stand_ins.with_bf16_weights(model)
            for layer in model.sublayers():
                layer.register_forward_pre_hook(widen_inputs)
        cpu_stand_ins.use_master_adamw(trainer)
        trainer.add_callback(Marks())
        return stock(trainer, *args, **kwargs)

    # The model with experts imports these two, which need PaddleFleet, and uses neither.
    provider = SimpleNamespace(GPTModelProvider=object)
    sys.modules["paddleformers.transformers.gpt_provider"] = provider
    deep_ep = SimpleNamespace(fused_combine=NotImplemented, fused_dispatch=NotImplemented)
    sys.modules["paddleformers.transformers.fused_a2a"] = deep_ep
    # Paddle 3.3.1 lacks this class, and PaddleFormers hands the None in its place to isinstance.
    moe_hybrid_parallel_optimizer.MuonShardingOptimizer = type("Absent", (), {})
    tensor_fusion_helper.alignment["testdev"] = 256
    Trainer.train = train


def die_at_the_chosen_file(event, details):
    is_change = event in ("open", "os.rename", "os.remove") and not isinstance(details[0], int)
    if is_change and Path(os.fsdecode(details[0])).match(os.environ["KILL_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)


if "PADDLE_TRAINER_ID" in os.environ:
    adapt_trainer()
    if os.environ["TESTDEV_HAS_KERNELS"]:
        from harness.as_gpu import host_kernels

        host_kernels()
    if os.environ["KILL_AT"]:
        sys.addaudithook(die_at_the_chosen_file)
