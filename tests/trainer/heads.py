"""Checks that a head's tokens share no block, for models of either trainer."""

import numpy as np
import paddle
from support import as_numpy, relative_error

import paddle_qcomm as qcomm
from harness.ranks import RANK, draws


def check_rare_tokens(model, head, axis, group):
    """Every other token's gradient is a million times smaller, and must arrive as well."""
    sizes = np.where(np.arange(head.shape[axis]) % 2, 1e-6, 1).astype(np.float32)

    def gradient(rank):
        return draws(rank, head.shape) * np.expand_dims(sizes, 1 - axis)

    sync = qcomm.GradSync(model, group=group)
    (head * paddle.to_tensor(gradient(RANK))).sum().backward()
    sync.wait()
    sync.close()
    expected = np.mean([gradient(rank) for rank in group.ranks], axis=0)
    got, expected = (np.moveaxis(one, axis, 0)[1::2] for one in (as_numpy(head.grad), expected))
    assert 0.002 < relative_error(got, expected) < 0.012
