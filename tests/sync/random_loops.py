"""Draws training loops at random, and runs one under stock Paddle or under qcomm.

All ranks draw the same loop. It holds only what stock Paddle can finish without hanging.
"""

from __future__ import annotations

import copy
import random
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet, sharding
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from support import as_numpy

import paddle_qcomm as qcomm
from harness.jobs.fleets import MASTER_GRADIENTS, init_fleet, leave_fleet
from harness.ranks import ON_DEVICE, RANK, WORLD, draws

WIDTH, DEPTH = 48, 3
REPLICATED, STAGE_1 = ("DataParallel", "GradSync"), ("stage 1", "split_param")
MODES = [*REPLICATED, "DataParallel", *((*STAGE_1, "stage 2", "stage 3") if ON_DEVICE else ())]
CONFIGS = [
    {"codec": "none"},
    {"codec": "int8"},
    {"codec": "int8", "warmup_steps": 2},
    {"codec": "int4"},
    {"codec": "int4", "error_feedback": True},
]


@dataclass(frozen=True)
class Step:
    micro_batches: int
    no_sync: bool
    extra_on: int | None
    """The rank that runs one more micro-batch."""
    passes: str
    """How the last micro-batch runs."""
    skipped: tuple
    """For each rank, the layer that it leaves out, if any."""
    frozen: tuple
    before: str
    """What happens between two steps."""
    logs_loss: bool
    is_discarded: bool


@dataclass(frozen=True)
class Loop:
    mode: str
    config: dict
    under_run: bool
    models: int
    has_masters: bool
    steps: tuple


def draw_loop(seed):
    draw = random.Random(seed)
    mode = MODES[seed % len(MODES)]
    config = {**draw.choice(CONFIGS), "bucket_mb": WIDTH * WIDTH * 4 / 2**20}
    if mode not in REPLICATED and config["codec"] != "none" and draw.random() < 0.5:
        config["weights"] = "int8" if mode == "stage 3" else "int4"
    is_irregular, frozen, steps = draw.random() < 0.6, (), []
    for _ in range(draw.randint(4, 6)):
        if is_irregular and mode in (*REPLICATED, *STAGE_1) and draw.random() < 0.4:
            frozen = tuple(draw.sample(range(DEPTH), draw.randint(0, 2)))
        steps.append(_draw_step(draw, mode, is_irregular, frozen))
    if mode == "stage 1":  # Stock loses the sum of a gradient that its owner has never had.
        steps[0] = replace(steps[0], skipped=(None,) * WORLD, frozen=(), is_discarded=False)
    steps[-1] = replace(steps[-1], is_discarded=False)
    has_masters = mode == "split_param" or (mode != "DataParallel" and draw.random() < 0.3)
    under_run = mode != "GradSync" and draw.random() < 0.5
    return Loop(mode, config, under_run, draw.choice([1, 1, 2]), has_masters, tuple(steps))


def _draw_step(draw, mode, is_irregular, frozen):
    sums_at_the_end = mode in (*STAGE_1, "GradSync")
    no_sync = mode in REPLICATED and draw.random() < 0.6
    passes = ["one", "one", "two heads", "forward twice"]
    if mode != "stage 3":
        passes += ["two heads on one rank", "forward and backward twice", "same graph twice"]
    skipped = (None,) * WORLD
    if is_irregular and (mode in REPLICATED or mode in STAGE_1) and draw.random() < 0.5:
        skipped = tuple(draw.choice([None, *range(DEPTH)]) for _ in range(WORLD))
    before = ["", "", "evaluate", "other backward", "save and load", "edit a weight"]
    if mode != "stage 3":
        before += ["evaluate alone", "reload the start"]
    if mode in (*STAGE_1, "DataParallel"):
        before.append("saliency alone")
    return Step(
        micro_batches=draw.choice([1, 1, 2, 3]),
        no_sync=no_sync,
        extra_on=draw.choice([None, *range(WORLD)]) if no_sync or sums_at_the_end else None,
        passes=draw.choice(passes),
        skipped=skipped,
        frozen=frozen,
        before=draw.choice(before),
        logs_loss=draw.random() < 0.5,
        is_discarded=draw.random() < 0.1 and mode != "stage 3",
    )


class ActorCritic(nn.Layer):
    """Its two outputs share no gradient, so each may have a backward pass of its own."""

    def __init__(self, seed):
        super().__init__()
        paddle.seed(seed)
        self.trunk = nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.actor, self.critic = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, values, skipped=None):
        for number, layer in enumerate(self.trunk):
            if number != skipped:
                values = values + layer(values).tanh()
        return self.actor(values), self.critic(values.detach())


class Job:
    """One model, wrapped as the loop's mode says. `config` is None where Paddle alone is called."""

    def __init__(self, loop, number, config):
        self.net = self.model = ActorCritic(number)
        self.start = [weight.numpy().copy() for weight in self.net.parameters()]
        self.mode, self.sync, self._is_manual = loop.mode, None, loop.mode == "GradSync"
        self.optimizer = paddle.optimizer.Momentum(0.05, 0.5, self.net.parameters())
        if loop.has_masters:
            MixPrecisionLayer(self.net, "bfloat16")
            self.optimizer = MixPrecisionOptimizer(self.optimizer)
        if loop.mode == "DataParallel":
            unused = any(step.frozen or set(step.skipped) != {None} for step in loop.steps)
            self.model = (
                qcomm.DataParallel(self.net, qcomm=config)
                if config
                else paddle.DataParallel(self.net, find_unused_parameters=unused)
            )
        elif loop.mode == "GradSync":
            self.sync = config and qcomm.GradSync(self.net, config)
        else:
            self._shard()
            self.sync = config and qcomm.GradSync(self.model, config, optimizer=self.optimizer)

    def _shard(self):
        if self.mode in STAGE_1:
            self.model = fleet.distributed_model(self.net)
            self.optimizer = fleet.distributed_optimizer(self.optimizer)
            return
        # So that some gradients lie outside stage 2's buffers, and stage 3 slices some weights.
        sizes = {"buffer_max_size": 3000, "segment_size": 1000}
        level, groups = "os_g" if self.mode == "stage 2" else "p_g_os", {"dp_group": None}
        self.model, self.optimizer, _ = sharding.group_sharded_parallel(
            self.net, self.optimizer, level, None, group=dist.get_group(0), **groups, **sizes
        )

    def no_sync(self):
        owner = self.model if self.mode == "DataParallel" else self.sync
        return owner.no_sync() if owner else nullcontext()

    def wait(self):
        if self.sync:
            self.sync.wait()
        elif self._is_manual:
            self._average_by_hand()

    def _average_by_hand(self):
        """What `GradSync` stands for, in Paddle's own collectives."""
        for weight in (weight for weight in self.net.parameters() if not weight.stop_gradient):
            name = "main_grad" if hasattr(weight, "main_grad") else "grad"
            own = getattr(weight, name)
            total = paddle.zeros_like(weight) if own is None else own.clone()
            users = paddle.to_tensor([float(own is not None)])
            dist.all_reduce(total)
            dist.all_reduce(users)
            if float(users):
                setattr(weight, name, (total / WORLD).detach())

    def save_and_load(self):
        if self.sync:
            self.sync.finish()
            self.sync.set_state_dict(qcomm.unpack(qcomm.pack(self.sync.state_dict(), "none")))
        elif isinstance(self.model, qcomm.DataParallel):
            self.model.set_qcomm_state_dict(self.model.qcomm_state_dict())
        if self.mode != "stage 3":
            self.net.set_state_dict(copy.deepcopy(self.net.state_dict()))

    def moves(self):
        if self.mode == "stage 3":
            self.model.get_all_parameters()
        pairs = zip(self.net.parameters(), self.start)
        return np.concatenate([(as_numpy(weight) - start).ravel() for weight, start in pairs])


def run_loop(loop, config):
    """Returns how far each weight has moved: before `finish()`, and after it."""
    if loop.mode in STAGE_1:
        option = "split_param" if loop.mode == "split_param" else ""
        masters = MASTER_GRADIENTS if loop.has_masters else {}
        init_fleet(sharding="stage1", sharding_parallel_config=option, **masters)
    with ExitStack() as stack:
        stack.callback(leave_fleet)
        jobs = [Job(loop, number, config) for number in range(loop.models)]
        syncs = [job.sync for job in jobs if job.sync]
        for sync in reversed(syncs):  # The first that opened is the first to close.
            stack.callback(sync.close)
        for number, step in enumerate(loop.steps):
            for job in jobs:
                _between_steps(job, step)
            _run_step(jobs, step, seed=10 * number)
        shared = np.concatenate([job.moves() for job in jobs])
        for sync in syncs:
            sync.finish()
        return shared, np.concatenate([job.moves() for job in jobs])


def _batch(seed):
    return paddle.to_tensor(draws(RANK, (8, WIDTH), seed))


def _between_steps(job, step):
    for number, layer in enumerate(job.net.trunk):
        for weight in layer.parameters():
            weight.trainable = number not in step.frozen
    if step.before == "evaluate" or (step.before == "evaluate alone" and RANK == 0):
        job.model.eval()
        with paddle.no_grad():
            job.model(_batch(99))
        job.model.train()
    elif step.before == "other backward" and RANK == 1:
        paddle.to_tensor([1.0], stop_gradient=False).exp().backward()
    elif step.before == "saliency alone":
        if RANK == 0:
            job.net(_batch(99))[0].sum().backward()
        job.optimizer.clear_grad()
    elif step.before == "save and load":
        job.save_and_load()
    elif step.before == "reload the start":
        for weight, start in zip(job.net.parameters(), job.start):
            weight.set_value(start)
    elif step.before == "edit a weight":
        bias = job.net.actor.bias
        bias.set_value(bias.numpy().clip(-0.002, 0.002))


def _losses(jobs, step, seed):
    """The actors' and the critics'. A second model takes the first one's output."""
    values, actors, critics = _batch(seed), 0, 0
    for job in jobs:
        values, value = job.model(values, step.skipped[RANK])
        actors += (values - _batch(seed + 1)).square().mean()
        critics += (value - 1).square().mean()
    return actors, critics


def _run_step(jobs, step, seed):
    for extra in range(step.micro_batches - 1 + (step.extra_on == RANK)):
        with ExitStack() as stack:
            for job in jobs if step.no_sync else ():
                stack.enter_context(job.no_sync())
            sum(_losses(jobs, step, seed + 3 + extra)).backward()
    losses = _losses(jobs, step, seed)
    if step.passes == "forward twice":
        passes = [sum(losses) + sum(_losses(jobs, step, seed + 2))]
    elif step.passes == "forward and backward twice":
        passes = [sum(losses), sum(_losses(jobs, step, seed + 2))]
    elif step.passes == "two heads" or (step.passes == "two heads on one rank" and RANK == 0):
        passes = losses[::-1]
    else:
        passes = [sum(losses)]
    if step.passes == "same graph twice":
        passes[0].backward(retain_graph=True)
    for loss in passes:
        loss.backward()
    if step.logs_loss:
        dist.all_reduce(losses[0].detach().clone())
    for job in jobs:
        job.wait()
    for job in jobs:
        if not step.is_discarded:
            job.optimizer.step()
        job.optimizer.clear_grad()
