import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from harness.launcher import fleetrun
from paddle_qcomm.config import as_text

QCOMM = Path(sys.executable).with_name("qcomm")
INTROSPECTING = """
import atexit, sys
names = sorted(name for name in globals() if name != "__annotations__")
print(sys.argv, sys.path[0], __file__, __name__, __spec__, names, sys.stdout.write_through)
print({"paddle", "numpy"} & set(sys.modules))
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
sys.exit(int(sys.argv[1]))
"""
# Trains once for each way in which a script may come by its arguments.
STOCK_SCRIPT = f"""
import sys
sys.path += ["{ROOT}"]
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from harness.jobs.training import SAMPLES, QCommTrainingArguments, llama, settings

unset = QCommTrainingArguments(**settings(max_steps=1))
Trainer(llama(), args=unset, train_dataset=SAMPLES).train()

class Subclass(Trainer):
    pass

parser = PdArgumentParser(TrainingArguments)
off = settings(max_steps=1, qcomm="off")
for parse in (parser.parse_json_file_and_cmd_lines, lambda: parser.parse_dict(off)):
    Subclass(llama(), args=parse()[0], train_dataset=SAMPLES).train()
"""


def run(*words, folder):
    return subprocess.run([*words], cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("code", [0, 7])
def test_the_script_sees_what_python_shows_it(code, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/script.py").write_text(INTROSPECTING)
    words = ["job/script.py", str(code), "--help", "--", "--qcomm", "a b"]
    stock = run(sys.executable, "-u", *words, folder=tmp_path)
    ours = run(QCOMM, "run", "--qcomm", "int4", *words, folder=tmp_path)
    assert (ours.returncode, ours.stdout) == (code, stock.stdout)
    assert ("built no Trainer" in ours.stderr) == (code == 0)


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        (["off", "OFF", " False ", "no", "n", "f", "0", "null", "None", "", None, False, 0], None),
        (["on", "True", "YES", "y", "t", "1", "\uff4f\uff4e", True, 1], "int8"),
        (["none"], "none"),
    ],
)
def test_each_spelling_of_on_and_off(words, meaning):
    assert [as_text(word) for word in words] == [meaning] * len(words)


def test_signals_reach_the_script(tmp_path):
    (tmp_path / "script.py").write_text("import time; print('up'); time.sleep(60)")
    with subprocess.Popen(
        [QCOMM, "run", tmp_path / "script.py"], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait(timeout=30) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [(["lost.py"], "lost.py: no such script"), (["--qcomm", "itn8", __file__], "Did you mean")],
)
def test_bad_input(words, message, tmp_path):
    done = run(QCOMM, "run", *words, folder=tmp_path)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("ours", "codecs"),
    [
        ([], ["int8", "int4"]),
        pytest.param(["--qcomm", "bf16"], ["bf16"] * 3, marks=pytest.mark.thorough),
        pytest.param(["--qcomm", "false"], [], marks=pytest.mark.thorough),
    ],
    ids=["file", "command line", "off"],
)
def test_an_unmodified_script_trains_compressed(ours, codecs, tmp_path):
    job = {"output_dir": "out", "device": "cpu", "report_to": ["none"], "qcomm": {"codec": "int4"}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "script.py").write_text(STOCK_SCRIPT)
    code, logs = fleetrun(
        2, [QCOMM, "run", *ours, "script.py", "job.json", "--max_steps", 2], tmp_path
    )
    assert code == 0, logs
    assert re.findall(r"\[qcomm\] codec (\w+)", logs[0]) == codecs
    assert logs[0].count("fewer bytes") == len(codecs) and "nothing was compressed" not in logs[0]


def test_the_example_of_a_plain_loop(tmp_path):
    code, logs = fleetrun(2, [ROOT / "examples/plain_loop.py"], tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss (\S+), 3\.\d\dx fewer", logs[0])]
    assert code == 0 and len(losses) == 5 and losses[-1] < losses[0] < 4, logs
