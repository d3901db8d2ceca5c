import re
import tomllib
from importlib import resources

import numpy as np
import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedplat import InputError
from fedplat.config import presets
from fedplat.config.load import Layer, resolve
from fedplat.config.merge import flattened, parse_assignments

TEMPLATE = resources.files("fedplat.config").joinpath("templates/experiment.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def run(text="", *sets):
        (tmp_path / "e.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return resolve([Layer.of("e.toml"), Layer.of(parse_assignments(sets), "--set")])

    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 5", "e.toml, line 1: round: unknown key. Did you mean 'rounds'?"),
        ("lr = 0.1", "lr: unknown key. Did you mean 'train.lr'?"),
        ("\n[trian]\nlr = 0.1", "line 2: trian: unknown key. Did you mean 'train'?"),
        ("[train]\nepochs = 1\nLR = 0.1", "line 3: train.LR: unknown key. Did you mean 'lr'?"),
        ("[train]\nlr = -1", "line 2: train.lr: found -1, but it should be greater than 0."),
        ("train.lr = nan", "train.lr: found nan, but it should be a finite number."),
        ("train.lr = inf", "train.lr: found inf"),
        ("train.lr = '0.1'", "train.lr: found '0.1', but it should be a number."),
        ("rounds = 2.5", "rounds: found 2.5, but it should be a whole number."),
        ("rounds = true", "rounds: found True"),
        ("train = 3", "train: found 3, but it should be a table of settings."),
        ("format = 2", "format: found 2, and this release reads format 1."),
        ("evaluate.target_accuracy = 80", "found 80, but it should be less than or equal to 1."),
        ("evaluate.plateau_delta = 2", "plateau_delta: found 2, but an accuracy is from 0 to 1."),
        ("evaluate.stop_at_target = true", "Set evaluate.target_accuracy or"),
        ("clients_per_round = 51", "clients_per_round: found 51, but there are only 50 clients."),
        ("engine.kind = 'fast'", "engine.kind: found 'fast', but it should be 'auto', 'batched' or 'sequential'."),
        ("engine.device = 'gpu'", "engine.device: found 'gpu', but it should be auto, cpu, cuda or cuda:N."),
        ("data.kind = 'fashion_mnist'", "data.kind: unknown kind 'fashion_mnist'. Did you mean 'fashion-mnist'?"),
        ("data.partition = { kind = 'dirichlet', alpha = 0 }", "data.partition.alpha: found 0"),
        ("data = { kind = 'synthetic', partition = 'iid' }", "data.partition: unknown key for the kind 'synthetic'."),
        ("model.hidden = [10, 0]", "model.hidden[1]: found 0"),
        ("[strategy]\npreset = 'ambel'", "line 2: strategy.preset: unknown recipe 'ambel'. Did you mean 'amble'?"),
        ("strategy.preset = 'mine.toml'", "strategy.preset: there is no file"),
        (
            "strategy.codec = 'top-k'",
            "strategy.codec.kind: unknown kind 'top-k'. Did you mean 'topk'? Choose from: dense,",
        ),
        ("strategy.codec = 'pufferfish'", "Set strategy.transform to it."),
        (
            "strategy.codec = { kind = 'nested-dithered', ratio = 4 }",
            "strategy.codec.ratio: found 4, but it should be odd",
        ),
        ("strategy.planner.quantile = 0.5", "strategy.planner.quantile: unknown key: the kind here is 'fixed'"),
        ("strategy.planner = 'json:JSONDecoder'", "should be a subclass of fedplat.parts.Planner"),
        ("strategy.planner = 'fedplat.parts:Planner'", "should define plan"),
        ("strategy.planner = 'mine.py'", "Name your own code as 'file.py:name'"),
        ("fleet.preset = 'phone'", "fleet.preset: unknown fleet 'phone'. Did you mean 'phones'?"),
        ("[fleet]\ndropout = 2", "line 2: fleet.dropout: found 2"),
        ("fleet.drop_out = 0.1", "Did you mean 'dropout'?"),
        (
            "[[fleet.devices]]\n[[fleet.devices]]\nprofile = 'lapotp'",
            "line 3: fleet.devices[1].profile: unknown device",
        ),
        ("fleet.devices = [{}, {}]", "fleet.devices[1].name: 'device' is used twice."),
        ("fleet.slowdowns = [{ device = 'phone' }]", "fleet.slowdowns[0].device: found 'phone'."),
        ("fleet.slowdowns = [{ clients = [50] }]", "clients run from 0 to 49"),
        ("seed = 1\n[data]\nkind = digits", "e.toml, line 3: this is not valid TOML"),
        ("seed =\u00a01", "no-break or invisible space"),
        ("format = '1'", "format: found '1', but it should be a whole number."),
        ("seed = 1\nseed = 2\n", "line 2: this is not valid TOML"),
        ("x = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_an_error_names_the_place_the_value_and_the_fix(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_an_error_in_an_override_or_a_preset_points_there(load, tmp_path):
    with pytest.raises(InputError, match=r"^--set: train\.lr: found 0"):
        load("train.lr = 1", "train.lr=0")
    with pytest.raises(InputError, match="KEY=VALUE"):
        load("", "rounds")
    (tmp_path / "empty.toml").write_text("")
    with pytest.raises(InputError, match=r"empty\.toml holds no settings"):
        load("strategy = 'empty.toml'")
    (tmp_path / "board.toml").write_text("step_ms = 5\ngflop = 3")
    (tmp_path / "lab.toml").write_text("[[devices]]\nprofile = 'board.toml'")
    with pytest.raises(InputError, match=r"board\.toml, line 2: gflop: unknown key\. Did you mean 'gflops'"):
        load("fleet.preset = 'lab.toml'")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(load, encoding, newline):
    text = TEMPLATE.replace("[fleet]", '[fleet]\ndescription = "café"')
    assert load(text.replace("\n", newline).encode(encoding)) == load(text)


def test_the_templates_commented_settings_work(load):
    uncommented = re.sub(r"(?m)^# (\w+ = )", r"\1", TEMPLATE)
    assert uncommented != TEMPLATE
    assert load(uncommented).strategy.planner.quantile == 0.7


def test_a_value_that_is_not_toml_is_a_string():
    sets = ["seed=3", "model.kind=mlp", "model.hidden=[4, 5]", "evaluate.stop_at_target=true", "x=a=b", "y=1\nz=2"]
    assert flattened(parse_assignments(sets)) == {
        "seed": 3,
        "model.kind": "mlp",
        "model.hidden": [4, 5],
        "evaluate.stop_at_target": True,
        "x": "a=b",
        "y": "1\nz=2",
    }


def test_an_override_changes_a_presets_part_and_another_kind_replaces_it(load):
    changed = load("strategy.preset = 'amble-steps'", "strategy.planner.quantile=0.9").strategy.planner
    assert (changed.kind, changed.adapt, changed.quantile) == ("amble", "steps", 0.9)
    assert load("strategy.preset = 'amble-steps'", "strategy.planner=fixed").strategy.planner.kind == "fixed"
    assert load(TEMPLATE, "model.kind=linear").model.kind == "linear"
    assert load(TEMPLATE, "data.kind=synthetic").data.clients == 30
    assert load(TEMPLATE, "data.kind=mnist").data.partition.alpha == 0.5
    assert load("", "data.partition.alpha=2", "data.partition.kind=dirichlet").data.partition.alpha == 2
    assert load("strategy = 'amble'", "strategy.schedule.grace=none").strategy.schedule.grace is None


@pytest.mark.parametrize("recipe", presets.RECIPES.names())
@pytest.mark.parametrize("fleet", presets.FLEETS.names())
def test_a_resolved_experiment_reads_back_as_itself(load, recipe, fleet):
    table = load(TEMPLATE, f"strategy={recipe}", f"fleet={fleet}", "fleet.memory_mb=none").table()
    assert load(tomli_w.dumps(table)).table() == table


def test_another_preset_takes_effect_on_a_resolved_experiment(load):
    stored = tomli_w.dumps(load(TEMPLATE, "strategy.optimizer.momentum=0.5").table())
    sets = ["strategy.preset=fedprox", "fleet.preset=phones"]
    assert load(stored, *sets).table() == load(TEMPLATE, "strategy.optimizer.momentum=0.5", *sets).table()


def test_own_presets_are_found_beside_their_file_and_not_needed_once_resolved(tmp_path):
    folder = tmp_path / "project" / "fleet"
    folder.mkdir(parents=True)
    (folder / "board.toml").write_text("step_ms = 5\ndropout = 0.5")
    (folder / "lab.toml").write_text(
        "jitter = 0.2\ndevices = [{ profile = 'board.toml', share = 3 }, { profile = 'laptop' }]"
    )
    (folder / "mine.toml").write_text("optimizer = { momentum = 0.7 }")
    (folder.parent / "e.toml").write_text(
        "strategy = 'fleet/mine.toml'\n[fleet]\npreset = 'fleet/lab.toml'\ndropout = 0.1"
    )
    experiment = resolve([Layer.of("project/e.toml")])
    devices = [(d.name, d.share, d.jitter, d.dropout) for d in experiment.fleet.devices]
    assert devices == [("board", 3, 0.2, 0.1), ("laptop", 1, 0.2, 0.1)]
    assert experiment.strategy.optimizer.momentum == 0.7
    for path in folder.iterdir():
        path.unlink()
    assert resolve([Layer.of(experiment.table())]).table() == experiment.table()


def test_python_values_are_accepted(tmp_path):
    given = {
        "seed": np.int64(3),
        "train.lr": np.float32(0.5),
        "model": {"hidden": (4, 5)},
        "data": {"kind": "mnist", "path": tmp_path},
    }
    experiment = resolve([Layer.of(given)])
    assert (experiment.seed, experiment.train.lr, experiment.model.hidden) == (3, 0.5, [4, 5])


KEYS = sorted(
    {
        *flattened(resolve([]).table()),
        *flattened(tomllib.loads(TEMPLATE)),
        "fleet.devices",
        "fleet.dropout",
        "data",
        "fleet",
        "strategy",
        "strategy.planner",
        "data.path",
    }
)
scalars = st.one_of(
    st.booleans(), st.integers(), st.floats(), st.text("ab./\0", max_size=4), st.sampled_from(["none", "amble"])
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["kind", "preset", "profile", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), values, max_size=2), min_size=1, max_size=2))
def test_any_settings_resolve_or_are_refused_clearly(layers):
    try:
        table = resolve([Layer.of(layer) for layer in layers]).table()
    except InputError as error:
        assert re.match(r"[\w.\[\]]+: ", str(error))  # noqa: PT017
    else:
        assert resolve([Layer.of(tomllib.loads(tomli_w.dumps(table)))]).table() == table


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(TEMPLATE)), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_file_resolves_or_is_refused_by_name(load, start, length, noise):
    content = TEMPLATE.encode()
    try:
        assert load(content[:start] + noise + content[start + length :]).rounds >= 1
    except InputError as error:
        assert "e.toml" in str(error) or "path" in str(error)  # noqa: PT017


def test_a_deadline_keeps_the_recipes_other_schedule_settings(load):
    schedule = load("strategy = 'overselect'", "strategy.schedule.kind=deadline").strategy.schedule
    assert (schedule.kind, schedule.extra) == ("deadline", 0.3)
    assert load("data = { kind = 'mnist', path = 'x' }", "data.kind=fashion-mnist").data.path is None


def test_a_devices_own_value_wins_in_its_table_and_loses_to_a_later_layer(load):
    text = "[fleet]\ndropout = 0.1\ndevices = [{ profile = 'laptop', dropout = 0.9 }, { profile = 'phone-fast' }]"
    assert [device.dropout for device in load(text).fleet.devices] == [0.9, 0.1]
    assert [device.dropout for device in load(text, "fleet.dropout=0.5").fleet.devices] == [0.5, 0.5]
