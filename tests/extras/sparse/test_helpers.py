"""Offsets, configs and the tuner."""

import json

import pytest
import torch

import hidet
from hidet_sparse import KernelMapCache, nn, tuning
from hidet_sparse.knobs import CANDIDATES, Knobs
from hidet_sparse.utils.helpers import (
    as_tuple,
    autotune,
    dump_tunable_config,
    generate_kernel_offsets,
    load_tunable_config,
)
from tests.support.sparse import SmallUNet, assert_close, cloud, expected


def test_as_tuple():
    assert (as_tuple(2), as_tuple([1, 2], size=2), as_tuple(torch.tensor([4]), size=1)) == ((2, 2, 2), (1, 2), (4,))
    with pytest.raises(ValueError, match="stride must be one value or 3"):
        as_tuple([1, 2], name="stride")


def test_the_offsets_of_each_layout():
    last_fastest, first_fastest = [[0, 0], [0, 1], [1, 0], [1, 1]], [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert generate_kernel_offsets(2, 2, 1, 1).tolist() == last_fastest
    assert generate_kernel_offsets(2, 2, 1, 1, "minkowski").tolist() == first_fastest
    assert generate_kernel_offsets(2, 2, 1, 1, "torchsparse").tolist() == last_fastest
    assert generate_kernel_offsets(2, 3, 1, 1, "torchsparse")[:2].tolist() == [[-1, -1], [0, -1]]
    assert generate_kernel_offsets(2, (2, 3), 1, 1, "minkowski")[:3].tolist() == [[0, -1], [1, -1], [0, 0]]
    assert generate_kernel_offsets(1, 4, 2, 3).tolist() == [[-6], [0], [6], [12]]


def test_a_config_is_nested_by_name_and_survives_json():
    config = json.loads(json.dumps(dump_tunable_config(SmallUNet())))
    assert list(config) == ["stem", "same", "down", "up"] and list(config["down"]) == ["0"]
    config["down"]["0"]["knobs"]["gather_tile"] = 16
    assert dump_tunable_config(load_tunable_config(SmallUNet(), config)) == config


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.pop("up"), "does not fit the model"),
        (lambda config: config["up"].update({"7": {}}), "does not fit 'up'"),
        (lambda config: config["up"]["0"]["shape"].update(out_channels=8), "does not fit 'up.0'"),
        (lambda config: config["up"]["0"]["knobs"].update(gather_tile=0), "gather_tile of 'up.0'"),
        (lambda config: config["up"]["0"]["knobs"].update(block_rows=1.5), "block_rows of 'up.0'"),
        (lambda config: config.update(format="hidet_sparse tuning", version=2), "version 2"),
    ],
)
def test_a_config_that_does_not_fit_changes_nothing(edit, message):
    model = SmallUNet()
    before, config = dump_tunable_config(model), dump_tunable_config(model)
    config["same"]["knobs"]["block_rows"] = 64
    edit(config)
    with pytest.raises(hidet.HidetError, match=message):
        load_tunable_config(model, config)
    assert dump_tunable_config(model) == before


def test_the_search_takes_the_fastest_value_of_each_knob_but_not_for_noise():
    def seconds(knobs):
        return 1 + (knobs.gather_tile != 16) + (knobs.padding_threshold != 1) + 0.001 * knobs.scatter_tile

    assert tuning.best_knobs(seconds, CANDIDATES["cuda"]) == Knobs(gather_tile=16, padding_threshold=1.0)


def test_the_file_is_loaded_only_if_it_fits(tmp_path, monkeypatch):
    tuned, path, cache = [], tmp_path / "new" / "tuning.json", KernelMapCache(3, "int32", "cpu")
    monkeypatch.setattr(tuning, "best_knobs", lambda *_: tuned.append(1) or Knobs(block_rows=len(tuned)))
    first = autotune(SmallUNet(), cache, cloud(), path)
    record = json.loads(path.read_text())
    assert (record["version"], record["device"][:4], record["layers"]) == (1, "cpu:", dump_tunable_config(first))
    assert dump_tunable_config(autotune(SmallUNet(), cache, [], path)) == record["layers"] and len(tuned) == 4
    assert dump_tunable_config(load_tunable_config(SmallUNet(), record)) == record["layers"]
    for change in {"device": "cuda: other"}, {"version": 0}, {"layers": {}}, None:
        path.write_text(json.dumps(record | change) if change else "{")
        tuned.clear()
        autotune(SmallUNet(), cache, cloud(), path)
        assert len(tuned) == 4 and json.loads(path.read_text()) == record
    with pytest.raises(hidet.HidetError, match="at least one"):
        autotune(nn.SparseConv3d(5, 5, 3), cache, [], path)


@pytest.mark.long
def test_tuning_keeps_the_answers_and_the_state():
    model, x = SmallUNet().train(), cloud(3000, side=20)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert autotune(model, KernelMapCache(3, "int32", "cpu"), iter([x, cloud()])) is model and model.stem[1].training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert dump_tunable_config(model)["same"]["knobs"]["block_rows"] in CANDIDATES["cpu"]["block_rows"]
    assert_close(model.eval()(x), expected(model, x))
