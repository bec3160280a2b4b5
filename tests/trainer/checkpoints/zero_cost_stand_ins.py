"""PaddleFormers' zero-cost checkpoint, without the part that needs a GPU.

Its workers read the weights from the device's memory by IPC. Here the callback leaves them in a
file instead. The steps of the callback and the manager, and the worker's other files, are real.
"""

import shutil
from pathlib import Path

from held_writes import obey
from paddleformers.trainer.utils import zero_cost_checkpoint as zcc


def offloaded(step):
    return Path(f"offloaded-{step}")


class Worker(zcc.ZeroCostCheckpointWorker):
    def run(self):
        while (task := self.task_queue.get())[0] != zcc.ZCCTaskType.FINISH:
            if task[0] == zcc.ZCCTaskType.PREPARE:
                self.process_prepare_task(task[1])
            else:
                self.status.value, self.global_step.value = (
                    zcc.ZCCWorkerStatus.DUMPING.value,
                    task[1],
                )
                statuses = zcc.ZCCWorkerStatus
                self.status.value = (
                    statuses.ERROR if self.process_dump_task() else statuses.IDLE
                ).value

    def _dump_static_objects(self, output_dir):
        pass

    def _dump_states(self, output_dir):
        obey(Path(output_dir, "optimizer"))
        if self.global_rank == 0:
            source = offloaded(self.trainer_state.global_step)
            shutil.copytree(source, output_dir, dirs_exist_ok=True)


def turn_on(trainer):
    """Call it before `train()`, since the arguments refuse the option without a GPU."""

    class Callback(zcc.ZeroCostCheckpointCallback):
        def maybe_update_zcc_worker(self, args, model, optimizer, global_step):
            trainer._save_flex_model_state(offloaded(global_step))
            trainer._save_flex_optimizer_state(offloaded(global_step))
            for signal in offloaded(global_step).glob(f"saved_signal_{args.process_index}"):
                signal.unlink()
            zcc.dist.barrier()
            self.manager.global_step, self.manager.ready_to_save = global_step, True

    trainer.args.enable_zero_cost_checkpoint, trainer.args.zcc_workers_num = True, 2
    trainer._get_zcc_implementation_classes = lambda: (Callback, Worker)
