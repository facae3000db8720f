"""Models with branches or data-dependent dims, from Python and from the C export, against onnxruntime."""

from functools import partial

import numpy as np
import pytest

import hidet
from benchmarks.models import fetch
from hidet_cpu import export_c
from tests.support.exported import EXAMPLE, link, run_example
from tests.support.onnx_models import assert_same_outputs, floats, ints, make_model, randn, run_reference
from tests.support.processes import Sandbox

pytestmark = pytest.mark.long


def exported(compiled, folder):
    export_c(compiled, folder)
    return link(EXAMPLE, folder, "model")


def test_silero_vad_carries_its_state_at_both_sample_rates(tmp_path):
    Sandbox(tmp_path).run("-m", "pip", "install", "--no-deps", "--target", "wheel", "silero-vad==6.3")
    compiled = hidet.compile(path := tmp_path / "wheel/silero_vad/data/silero_vad.onnx")
    program = exported(compiled, tmp_path / "c")
    for rate, length in (16000, 576), (8000, 288):
        state = np.zeros((2, 1, 128), np.float32)
        for _ in range(3):
            feeds = {"input": randn(1, length) / 9, "state": state, "sr": np.array(rate)}
            found = run_example(program, feeds)
            assert_same_outputs(found, compiled.run(feeds), rtol=0, atol=0)
            assert_same_outputs(found, run_reference(path, feeds), rtol=1e-4, atol=1e-4)
            state = found["stateN"]
        assert state.any()


def test_a_piper_voice(tmp_path):
    path = fetch("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    compiled = hidet.compile(path)
    program, lengths = exported(compiled, tmp_path), set()
    for count in 41, 9:
        feeds = {
            "input": np.random.randint(1, 120, (1, count)),
            "input_lengths": ints(count),
            "scales": floats(0, 1, 0),
        }
        found = compiled.run(feeds)
        assert_same_outputs(found, run_reference(path, feeds), rtol=0, atol=1e-3)
        assert_same_outputs(run_example(program, feeds), found, rtol=0, atol=0)
        assert abs(found["output"]).max() > 0.05
        lengths.add(found["output"].size)
    assert len(lengths) == 2
    runs = [compiled.run, partial(run_example, program)] * 2
    noisy = [run(feeds | {"scales": floats(0.667, 1, 0)})["output"] for run in runs]
    assert np.isfinite(noisy).all() and len({each.tobytes() for each in noisy}) == 4


def test_a_detector_that_ends_in_non_max_suppression():
    """Three strided convolutions, and a head that gives each cell two boxes with scores for three classes."""
    model = make_model(
        "float[batch,3,height,width] image",
        """
        _c1 = Conv <strides=[2,2], pads=[1,1,1,1]> (image, w1)   _r1 = Relu (_c1)
        _c2 = Conv <strides=[2,2], pads=[1,1,1,1]> (_r1, w2)     _r2 = Relu (_c2)
        _c3 = Conv <strides=[2,2], pads=[1,1,1,1]> (_r2, w3)     _r3 = Relu (_c3)
        _head = Conv (_r3, w4)
        _cells = Transpose <perm=[0,2,3,1]> (_head)
        _anchors = Reshape (_cells, by_anchor)
        _centres, _extents, _logits = Split <axis=2> (_anchors, parts)
        _sides = Sigmoid (_extents)
        _boxes = Concat <axis=2> (_centres, _sides)
        _odds = Sigmoid (_logits)
        _scores = Transpose <perm=[0,2,1]> (_odds)
        chosen = NonMaxSuppression <center_point_box=1> (_boxes, _scores, most, overlap, least)
        _places = Gather <axis=1> (chosen, image_and_box)
        boxes = GatherND (_boxes, _places)
        scores = GatherND (_scores, chosen)
        """,
        w1=randn(16, 3, 3, 3) / 4,
        w2=randn(32, 16, 3, 3) / 9,
        w3=randn(32, 32, 3, 3) / 12,
        w4=randn(14, 32, 1, 1) / 4,
        by_anchor=ints(0, -1, 7),
        parts=ints(2, 2, 3),
        most=ints(100),
        overlap=floats(0.2),
        least=floats(0.6),
        image_and_box=ints(0, 2),
    )
    compiled, counts = hidet.compile(model), []
    for image in randn(2, 3, 64, 96), randn(1, 3, 40, 33), np.zeros((1, 3, 16, 16), np.float32):
        found = compiled.run({"image": image})
        assert_same_outputs(found, run_reference(model, {"image": image}), rtol=0, atol=1e-3)
        counts.append(len(found["chosen"]))
    assert counts[0] > counts[1] > counts[2] == 0
