"""Checkpoints that release 0.1.0 wrote open whole, and training goes on from them."""

import json
from collections.abc import Mapping

import numpy as np
import pytest
from paddlenlp.trainer import TrainerCallback
from released_jobs import FILE, GOLDEN, JOBS, resume
from support import relative_error

import paddle_qcomm as qcomm
from paddle_qcomm.config import to_config
from paddle_qcomm.paddle_compat.frames import calling_trainer


class Loaded(TrainerCallback):
    """Notes what qcomm would save before the first step."""

    def on_train_begin(self, args, state, control, **kwargs):
        ours = calling_trainer(self)[0].callback_handler.callbacks[0]
        self.state = qcomm.unpack(qcomm.pack(ours._session._strategy.state_dict(), "none"), "numpy")


def lost(saved, loaded, path=""):
    """The paths of what `loaded` does not hold bit for bit. It may hold more."""
    if not isinstance(saved, Mapping):
        return [] if np.array_equal(saved, loaded) else [path]
    inner = (lost(value, (loaded or {}).get(key), f"{path}/{key}") for key, value in saved.items())
    return [one for paths in inner for one in paths]


@pytest.mark.filterwarnings("error:qcomm drops", "error:qcomm's", "error:DiLoCo starts anew")
@pytest.mark.parametrize(
    ("name", "backend"),
    # DiLoCo streams its fragments, and Numba's kernels cannot queue on a second stream.
    [(name, "cuda" if "diloco" in name else "numba") for name in JOBS],
    indirect=["backend"],
)
def test_a_released_checkpoint_opens_whole_and_trains_on(name, backend, capsys):
    saved = qcomm.unpack((GOLDEN / name / FILE).read_bytes(), "numpy")
    trainer = resume(name, [loaded := Loaded()])
    assert "another config" not in capsys.readouterr().out
    config, saved_config = to_config(JOBS[name][0]), qcomm.Config(**saved.pop("config"))
    if config.diloco:  # The keys that the job leaves out keep the defaults of that release.
        kept = loaded.state["diloco"]["settings"]
        config = to_config({**JOBS[name][0], "diloco": kept})
    config = config.model_copy(update={"bucket_mb": config.bucket_mb or 25})  # As a file has it.
    assert saved_config == config
    assert loaded.state["stats"]["seconds"] >= saved["stats"].pop("seconds")  # Loading counts too.
    if "diloco" in saved:
        assert (saved["diloco"].pop("version"), loaded.state["diloco"]["version"]) == (1, 3)
    assert lost(saved, loaded.state) == []
    # An encoder may change, so these are not the same bits. Without the state they are far off.
    error = relative_error(trainer.weights, np.load(GOLDEN / name / "last_weights.npy"))
    # Without error feedback, a saved residual is sent once, and loses what int4 loses.
    assert error < (0.12 if JOBS[name][0] == "int4" else 0.05)
    logged = {key for log in trainer.watch.logs for key in log}
    assert set(json.loads((GOLDEN / name / "log_keys.json").read_text())) <= logged
