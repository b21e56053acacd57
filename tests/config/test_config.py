from pathlib import Path

import pytest
from support import ROOT

from aclmpi import InputError
from aclmpi.config import Config, load_config
from aclmpi.config.messages import valid_keys

CLEAN = "data:\n  source: arrays\n  path: données\nmethods: [local, aclmm]\ntrain:\n  lr: 0.001\n"


def load(text, *overrides, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", overrides)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN, "utf-16-le"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "  \r\n"), "utf-8"),
        (CLEAN.replace("  ", "\t"), "utf-8"),
        (CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2), "utf-8"),
        (CLEAN.replace("0.001", "1e-3"), "utf-8"),
        (CLEAN.replace("0.001", "0,001"), "utf-8"),
        (
            CLEAN.replace("train", "Train").replace("aclmm", "ACLMM").replace("arrays", "Arrays"),
            "utf-8",
        ),
        (CLEAN.replace("[local, aclmm]", "local, aclmm"), "utf-8"),
        (CLEAN + "plan:\n", "utf-8"),
    ],
)
def test_a_config_as_people_save_it(text, encoding):
    config = load(text, encoding=encoding)
    assert config == load(CLEAN)
    assert (config.train.lr, config.data.path.name) == (0.001, "données")


def test_overrides():
    overrides = ["train.lr=1e-3", "train.steps=1e3", "seed=010", "data.split=dirichlet"]
    config = load("data: digits", *overrides, "data.split.alpha=0.1", "model.hidden=[8, 4]")
    assert (config.train.lr, config.train.steps, config.seed) == (0.001, 1000, 10)
    assert (config.data.split.alpha, config.model.hidden) == (0.1, [8, 4])


def test_paths_follow_the_file_and_overrides_the_working_directory(tmp_path):
    Path("sub").mkdir()
    Path("sub/c.yaml").write_text("data: {source: arrays, path: here}")
    assert load_config("sub/c.yaml").data.path == tmp_path / "sub" / "here"
    assert load_config("sub/c.yaml", ["data.path=there"]).data.path == tmp_path / "there"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: digits\ntrain: {stpes: 3}", "'train.stpes'. Did you mean 'steps'"),
        ("data: digits\nlr: 3", "Did you mean 'train.lr'"),
        ("dta: digits", "Did you mean 'data'"),
        ("data: digits\nseed: 1\nSeed: 2", "line 3.*'seed' repeats that of line 2"),
        ("data: digits\ntrain: {lr: -1}", "train.lr is '-1'.*greater than 0"),
        ("data: digits\ntrain: {lr: .nan}", "train.lr"),
        ("data: digits\ntrain: {steps: 2.5}", "train.steps"),
        ("data: digits\ntrain:\n  steps: 1.000", "without separators"),
        ("data: digits\ntrain:\n  lr: 1,000", "thousands or decimals"),
        ("data: digits\nplan: {groups: many}", "a whole number, or auto"),
        ("data: digits\ntrain: fast", "'train' is a section"),
        ("data: {source: digits, split: {alpha: 0.1}}", "'alpha' has no effect"),
        ("data: {source: arrays, path: x, clients: 3}", "'clients' has no effect"),
        ("data: arrays", "needs 'path'"),
        ("data: [digits", "line 1.*not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("data: &a {split: *a}", "nested"),
        ("data: digits\ntrain.lr: 3", "'train.lr' has a dot.*Write 'train:'"),
        ("data:\n  source: digits\n\tclients: 3", "Line 3 is indented with a tab"),
        ("seed: " + "[" * 5000, "nested 20 deep"),
        (
            "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "limit of 100,000 values",
        ),
        ("seed: 1", "'data' is required"),
        ("", "holds no keys"),
    ],
    ids=lambda text: text[:40],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_missing_file_and_a_bad_override():
    with pytest.raises(InputError, match=r"Cannot read the config nowhere\.yaml"):
        load_config("nowhere.yaml")
    with pytest.raises(InputError, match="KEY=VALUE"):
        load("data: digits", "steps")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.stem)
def test_a_resolved_config_reads_back_the_same(path):
    config = load_config(path)
    assert load_config(config.as_dict()) == config


def test_the_manual_has_every_key():
    manual = (ROOT / "docs" / "config.md").read_text()
    keys = valid_keys(Config)
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in manual] == []
