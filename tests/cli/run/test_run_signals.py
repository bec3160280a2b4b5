"""Signals under `qcomm run -- COMMAND`."""

import os
import pty
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

QCOMM = Path(sys.executable).with_name("qcomm")
# A rank at its hardest to find: an orphan, in a session of its own, with no environment.
WITH_A_RANK = "(env -i setsid sleep 100 & echo $!); echo $$; exec sleep 100"
COUNTING = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
print("up", flush=True)
count = 0
while signal.sigtimedwait({signal.SIGINT}, 0.5 if count else 10):
    count += 1
sys.exit(40 + count)
"""


def as_in_a_terminal():
    """A test run in the background inherits SIGINT and SIGQUIT as ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def started(script, count=2, before=(), options=()):
    """Yields qcomm, and the processes whose IDs the shell script prints."""
    words = [*before, QCOMM, "run", *options, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        words, **pipes, preexec_fn=as_in_a_terminal, start_new_session=True
    ) as ours:
        processes = [psutil.Process(int(ours.stdout.readline())) for _ in range(count)]
        try:
            yield ours, processes
        finally:
            for process in [ours, *processes]:
                with suppress(psutil.Error):
                    process.kill()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def soon(is_true):
    deadline = time.monotonic() + 20
    while not is_true() and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_true()


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT, signal.SIGALRM, 40])
def test_a_signal_ends_the_command_and_its_ranks_before_qcomm(number, capfd):
    with started(WITH_A_RANK) as (ours, processes):
        ours.send_signal(number)
        assert ours.wait(timeout=30) == -number
        assert not any(map(is_running, processes))
    told = capfd.readouterr().err
    assert f"sh was ended by {getattr(number, 'name', 'signal 40')}." in told


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_sigkill(kill, tmp_path):
    with started(f"trap '' TERM; {WITH_A_RANK}") as (ours, processes):
        processes += psutil.Process(ours.pid).children(recursive=True)
        kill(ours.pid, signal.SIGKILL)
        assert soon(lambda: not any(map(is_running, processes)))
    assert not list(tmp_path.iterdir())


def test_nothing_outlives_the_keeper():
    with started(WITH_A_RANK) as (ours, processes):
        processes[1].parent().kill()
        assert ours.wait(timeout=30) == -signal.SIGKILL
        assert not any(map(is_running, processes))


def test_the_command_is_told_to_end_if_both_are_killed():
    with started("echo $$; exec sleep 100", 1) as (ours, (command,)):
        keeper = command.parent()
        keeper.suspend()
        ours.kill()
        keeper.kill()
        assert soon(lambda: not is_running(command))


def test_a_command_that_takes_a_signal_well_leaves_no_ranks_either():
    with started("trap 'exit 0' TERM; setsid sleep 100 & echo $!; wait", 1) as (ours, (rank,)):
        ours.terminate()
        assert ours.wait(timeout=30) == 0 and not is_running(rank)


@pytest.mark.parametrize("codec_file", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_command_may_handle_signals_and_go_on(codec_file, tmp_path):
    (tmp_path / "codec.py").write_text("import paddle")
    options = ["--codec-file", tmp_path / "codec.py"] if codec_file else []
    script = "trap 'echo heard' QUIT 40; trap 'exit 5' TERM; echo $$"
    script += "; for _ in $(seq 400); do sleep 0.05; done"
    with started(script, 1, options=options) as (ours, _):
        for number in (signal.SIGQUIT, 40):
            ours.send_signal(number)
            assert ours.stdout.readline() == b"heard\n"
        ours.terminate()
        assert ours.wait(timeout=30) == 5


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_what_a_successful_command_leaves_in_the_background_goes_on(number, capfd):
    script = "trap : USR1; sleep 100 & echo $!; sleep 0.5"
    with started(script, 1, before=["nohup"]) as (ours, (background,)):
        ours.send_signal(number)
        assert ours.wait(timeout=30) == 0 and is_running(background)
    assert "[qcomm]" not in capfd.readouterr().err


def test_a_child_from_before_qcomm_is_left_alone():
    before = ["sh", "-c", 'sleep 100 & echo $!; exec "$@"', "-"]
    with started("exit 3", 1, before) as (ours, (stranger,)):
        assert ours.wait(timeout=30) == 3 and is_running(stranger)


@pytest.mark.parametrize("number", [32, 40, signal.SIGKILL])
def test_qcomm_dies_of_the_signal_that_ended_the_command(number):
    words = [QCOMM, "run", "--", "sh", "-c", f"kill -{number:d} $$"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    stock = subprocess.run(words[3:], timeout=60)
    assert done.returncode == stock.returncode and "Traceback" not in done.stderr


def test_the_command_inherits_what_it_would_without_qcomm():
    words = ["sh", "-c", "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"]
    stock, ours = (
        subprocess.check_output(["nohup", *before, *words], stdin=subprocess.DEVNULL, timeout=60)
        for before in ([], [QCOMM, "run", "--"])
    )
    assert ours == stock


@pytest.mark.parametrize("how", ["typed", "typed, in a group of its own", "sent", "sent to all"])
def test_an_interrupt_arrives_once(how):
    own_group = "import os; os.setpgid(0, 0)" if "group" in how else ""
    ours, terminal = pty.fork()
    if not ours:
        as_in_a_terminal()
        os.execv(QCOMM, [QCOMM, "run", "--", sys.executable, "-c", own_group + COUNTING])
    with open(terminal, "r+b", buffering=0) as keyboard:
        assert keyboard.readline().strip() == b"up"
        if how == "sent":
            os.kill(ours, signal.SIGINT)
        elif how == "sent to all":
            os.killpg(ours, signal.SIGINT)
        else:
            keyboard.write(b"\x03")
        assert os.waitstatus_to_exitcode(os.waitpid(ours, 0)[1]) == 41
