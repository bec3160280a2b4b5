import codecs
import re

import pydantic
import pytest

from harness import ROOT
from paddle_qcomm import Config
from paddle_qcomm.config import to_config

CLEAN = "codec: none\nbucket_mb: 10\nwarmup_steps: 10\n"
EXPECTED = Config(codec="none", bucket_mb=10, warmup_steps=10)
RUNAWAY = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-16-le", "utf-32")),
        ("# 梯度压缩\n" + CLEAN).encode("gbk"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("none", "None"),
        CLEAN.replace("none", "\N{FULLWIDTH LATIN SMALL LETTER N}one"),
        *(CLEAN.replace("10", ten) for ten in ("1e1", "1.0E+1", "10.0", "010", "'10'", "1_0")),
        "---\n" + CLEAN + "...\n",
        "codec: none\nbucket_mb: &ten 10\nwarmup_steps: *ten\n",
        "<<: {codec: int8, bucket_mb: 10}\ncodec: none\nwarmup_steps: 10\n",
        '{\n\t"Codec": "none",\n\t"bucket_mb": 1e1,\n\t"warmup_steps": 10\n}',
    ],
)
def test_files_as_people_save_them(saved, content):
    assert Config.load(saved(content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bukcet_mb: 5", "unknown key 'bukcet_mb'. Did you mean 'bucket_mb'?"),
        ("codec: itn8", "codec = 'itn8': unknown codec 'itn8'. Did you mean 'int8'?"),
        ("codec:", "codec = None: expected a codec name"),
        ("codec: int8\nCodec: none", "'codec' is repeated"),
        ('{"codec": "int8", "codec": "none"}', "'codec' is repeated"),
        ("diloco: {local_step: 5}", "unknown key 'local_step'. Did you mean 'local_steps'?"),
        ("diloco: {outer_momentum: 1}", "diloco.outer_momentum = 1.0: should be less than 1"),
        ("diloco: {island: rack}", "diloco.island = 'rack': expected `host`, or the number"),
        ("diloco: {local_steps: 3, fragments: 4}", "4 fragments cannot take turns in 3 local"),
        ("diloco: {local_steps: 8, fragments: 4, delay: 3}", "than local_steps / fragments = 2"),
        ("diloco: {island_codec: int8}", "island_codec has no effect"),
        ("diloco: true\ncodec: auto", "cannot take codec: auto"),
        ("diloco: {timeout: 0}", "diloco.timeout = 0.0: should be greater than 0"),
        ("bucket_mb: 0", "bucket_mb = 0.0: should be greater than 0"),
        ("bucket_mb: 1e9", "less than or equal to 4096"),
        ("bucket_mb: nan", "bucket_mb = nan: should be a finite"),
        ("bucket_mb: 2,5", "bucket_mb = '2,5': expected a plain number"),
        ("warmup_steps: -1", "greater than or equal to 0"),
        ("warmup_steps: 1.5", "warmup_steps = 1.5: should be a valid integer"),
        ("warmup_steps: 1:30", "warmup_steps = '1:30'"),
        ('{"warmup_steps": true}', "warmup_steps = True"),
        ("codec: fm32", "'fm32' is now called 'fp32_max_grad'"),
        ("codec: fp32_max_grad", "Give it in a rule"),
        ("codec: off", "'off' is no codec"),
        ("bits: 3", "bits = 3 has no effect on int8"),
        ("codec: adaptive\nbits: 1", "greater than or equal to 2"),
        ("error_feedback: maybe", "error_feedback = 'maybe': should be a valid boolean"),
        ("rules: [{match: a, codec: fm32}]", "rules[0].codec = 'fm32': 'fm32' is now called"),
        ("rules: [{mach: a, codec: none}]", "rules[0]: unknown key 'mach'. Did you mean 'match'?"),
        ("rules: [{match: a}]", "rules[0].codec: is missing"),
        ("rules: {match: a, codec: none}", "rules: expected a list"),
        ("rules:\n- match: *norm*\n  codec: none", "starts with * in quotes"),
        ('codec: "\\U99999999"', "no character"),
        pytest.param(f"a: &a {'x' * 10**5}\n? [{'*a,' * 2000}]\n: 1", "a key is a", id="list key"),
        ("# nothing set\n", "is empty"),
        ("int8", "expected `key: value` pairs"),
        ("codec: int8\n  bucket_mb: 3", "not valid YAML at line 2"),
        (b"\x89PNG\r\n\x1a\n\x01", "not a text file"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
        pytest.param(RUNAWAY, "more than 10,000 values", id="aliases"),
        pytest.param("- 1\n" * 200_000, "more than 10,000 values", id="long"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("codec: &me [*me]", "refers to itself"),
    ],
)
def test_errors_name_the_file_and_the_cause(saved, content, message):
    path = saved(content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{re.escape(message)}"):
        Config.load(path)


def test_paths_that_are_no_config(tmp_path):
    with pytest.raises(ValueError, match=r"lost\.yaml: no such file"):
        to_config("lost.yaml")
    with pytest.raises(ValueError, match="cannot be read"):
        to_config(tmp_path)


def test_every_form_of_a_config(saved):
    path = saved(CLEAN)
    forms = [EXPECTED, path, str(path), EXPECTED.model_dump(), EXPECTED.model_dump_json()]
    assert all(to_config(form) == EXPECTED for form in forms)
    assert to_config(" INT8 ") == Config()
    with pytest.raises(ValueError, match="Did you mean 'none'"):
        to_config("nonw")
    with pytest.raises(ValueError, match="a codec name, a path, a dict or a Config"):
        to_config(8)


def test_rules_and_feedback_as_people_write_them(saved):
    text = "Error_Feedback: No\nRules:\n- Match: '*Norm*'\n  Codec: Float16\n"
    config = Config(error_feedback=False, rules=[{"match": "*Norm*", "codec": "fp16"}])
    assert Config.load(saved(text)) == config == to_config(config.model_dump_json())
    assert Config.load(saved("rules:\n# - {match: a, codec: none}\n")) == Config()


def test_frozen():
    with pytest.raises(pydantic.ValidationError):
        Config().codec = "none"


def test_shipped_configs():
    loaded = {path.stem: Config.load(path) for path in (ROOT / "configs").iterdir()}
    assert loaded["int8"] == Config()
    assert len(set(loaded.values())) == len(loaded) > 1


def test_dilocos_defaults_are_the_measured_ones_and_make_room_for_fragments():
    settings = Config(diloco=True).diloco
    assert (settings.local_steps, settings.outer_lr, settings.outer_momentum) == (30, 0.8, 0.75)
    settings = Config(diloco={"fragments": 5, "delay": 10}).diloco
    assert settings.local_steps == 50 and "local_steps" not in settings.model_fields_set


def test_bits_may_be_for_the_islands_codec():
    assert Config(bits=3, diloco={"island": 2, "island_codec": "adaptive"}).bits == 3


@pytest.mark.parametrize(
    ("given", "meant"), [("Lossless", "lossless"), ("INT4", "int4"), ("none", "none"), (None, None)]
)
def test_weights(given, meant):
    assert to_config({"weights": given}).weights == meant


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weights": "losless"}, "weights = 'losless'.*Did you mean 'lossless'"),
        ({"weights": True}, "expected a codec name, one of.*lossless"),
        ({"codec": "lossless"}, "lossless is for the setting `weights`"),
    ],
)
def test_bad_weights(config, message):
    with pytest.raises(ValueError, match=message):
        to_config(config)


KINDS = "experts", "pipeline", "tensor", "context"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("codec: int8", {}),
        ("activations: off", {}),
        ("activations: INT8", dict.fromkeys(KINDS, "int8")),
        ("activations: true", dict.fromkeys(KINDS, "int8")),
        ("activations: {Experts: int4, tensor: auto}", {"experts": "int4", "tensor": "auto"}),
    ],
)
def test_activations(line, meant, tmp_path):
    (file := tmp_path / "job.yaml").write_text(line)
    config = Config.load(file)
    assert config.activation_settings == meant
    assert config == to_config(config.model_dump()) == Config(activations=meant)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"activations": "in8"}, "activations.*'in8'.*Did you mean 'int8'"),
        ({"activations": "adaptive"}, "activations cannot take that"),
        ({"activations": {"expert": "int8"}}, "'expert'.*Did you mean 'experts'"),
        ({"activations": {"tensor": ["int8"]}}, "activations.tensor"),
        ({"activations": "int8", "diloco": {}}, "`activations`"),
    ],
)
def test_bad_activations(config, message):
    with pytest.raises(ValueError, match=message):
        to_config(config)
