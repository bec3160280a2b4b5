from pathlib import Path

import pytest

from harness.jobs.training import Trainer, build, train, weights


@pytest.mark.parametrize("door", ["callback", "mixin", "add_callback"])
def test_one_rank_trains_as_stock_does(door, capsys):
    assert weights(train(door, max_steps=3)) == weights(train("stock", max_steps=3))
    assert "[qcomm] codec int8, one rank: nothing to sync" in capsys.readouterr().out


def test_one_rank_goes_on_from_a_run_on_two_that_was_cut_short():
    saving = {"save_strategy": "steps", "save_steps": 2, "output_dir": "two-then-one"}
    train("stock", max_steps=4, **saving)
    Path("two-then-one/checkpoint-2/qcomm_rank0_of_2.safetensors").touch()
    Path("two-then-one/checkpoint-4/qcomm_rank1_of_2.after2.unfinished").touch()
    with pytest.warns(UserWarning) as caught:
        train("mixin", resume=True, max_steps=4, **saving)
    told = " ".join(str(one.message) for one in caught)
    assert "resumes from step 2" in told and "the checkpoint is from 2 ranks" in told
    assert not list(Path("two-then-one/checkpoint-4").glob("qcomm*"))


def test_one_rank_passes_over_its_own_save_that_was_cut_short(monkeypatch):
    def save_model(trainer, folder):
        stock(trainer, folder)
        if trainer.state.global_step == 4:
            raise KeyboardInterrupt

    job = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "output_dir": "alone"}
    stock = Trainer.save_model
    monkeypatch.setattr(Trainer, "save_model", save_model)
    with pytest.raises(KeyboardInterrupt):
        train("mixin", save_total_limit=1, **job)
    monkeypatch.undo()
    with pytest.warns(UserWarning, match="resumes from step 2"):
        assert weights(train("mixin", resume=True, **job)) == weights(train("stock", max_steps=4))
    assert not list(Path("alone").glob("*/qcomm*"))


def test_a_trainer_without_one_model_is_refused():
    trainer = build("callback")
    trainer.model = object()
    with pytest.raises(NotImplementedError, match="is no Layer"):
        trainer.train()
