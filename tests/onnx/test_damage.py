"""Models that are damaged, oversized or oddly named give an answer or an error, and nothing else."""

import random

import onnx
import pytest

import hidet_core
from hidet_core import HidetError, HidetValueError, ImportOptions, PluginError, UnsupportedError, optimize
from hidet_onnx import from_onnx
from hidet_onnx.module import load_graph
from tests.support.onnx_models import assert_compiles_like_reference, floats, ints, make_model, randn

# A large one is too large for any machine, so that running its model fails at once.
ODD_NUMBERS = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 5, 64, 2**40, 2**63 - 1]
CPU = ImportOptions(device=hidet_core.Device("cpu"))


def sample():
    body = """
        _c = Conv<pads=[1,1,1,1], strides=[1,1], group=1>(x, w)
        _p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(_c)
        _r = Resize<mode="linear">(_p, "", scales)
        _a, _b = Split<axis=1>(_r, halves)
        _j = Concat<axis=1>(_b, _a)
        _t = Transpose<perm=[0,2,3,1]>(_j)
        _f = Reshape(_t, rows)
        _s = Slice(_f, starts, ends, axes)
        _g = Gather<axis=1>(_s, picks)
        _n = LayerNormalization<axis=-1>(_g, gain)
        _e = Pad(_n, pads)
        _u = local.Twice<axis=1>(_e)
        _k = Cast<to=17>(_u)
        _l = Cast<to=1>(_k)
        y = ReduceSum<keepdims=0>(_l, axes)
    """
    numbers = {"halves": ints(1, 1), "rows": ints(0, -1, 2), "starts": ints(1), "ends": ints(9), "axes": ints(1)}
    numbers |= {"picks": ints(0, -1), "pads": ints(0, 1, 0, 0, 0, 1), "scales": floats(1, 1, 2, 2)}
    model = make_model("float[n,2,4,4] x", body, domains=["local"], w=randn(2, 2, 3, 3), gain=randn(2), **numbers)
    text = """<domain: "local", opset_import: ["": 21]>
        Twice <axis> (x) => (y) { t = Softmax<axis: int = @axis>(x)  y = MeanVarianceNormalization<axes=[1]>(t) }"""
    model.functions.append(onnx.parser.parse_function(text))
    return model


def with_changed_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content))
        content[at] = rng.choice([rng.randrange(256), content[at] ^ 1 << rng.randrange(8)])
    return bytes(content)


def with_changed_meaning(model, rng):
    """Most changed bytes never get past the parser, so this changes fields."""
    graph = model.graph
    node, stored = rng.choice(graph.node), rng.choice(graph.initializer)
    match rng.randrange(6):
        case 0:
            node.op_type = rng.choice(sorted(s.name for s in onnx.defs.get_all_schemas() if not s.domain))
            del node.attribute[:]
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(
                ["", "x", stored.name, rng.choice(graph.node).output[0]]
            )
        case 2 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i = rng.choice(ODD_NUMBERS)
            attribute.ints[:] = [rng.choice([each, rng.choice(ODD_NUMBERS)]) for each in attribute.ints]
        case 3:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = rng.choice(ODD_NUMBERS)
        case 4:
            model.opset_import[0].version = rng.randrange(32)
        case _:
            values = onnx.numpy_helper.to_array(stored).copy()
            values.flat[rng.randrange(values.size)] = rng.choice(ODD_NUMBERS)
            stored.CopyFrom(onnx.numpy_helper.from_array(values, stored.name))
    return model.SerializeToString()


def survivors(folder, mutate, count, use):
    """How many mutants `use` accepts. A PluginError stands for an exception that nobody foresaw."""
    accepted = 0
    for seed in range(count):
        (path := folder / f"{seed}.onnx").write_bytes(mutate(sample(), random.Random(seed)))
        try:
            use(path)
            accepted += 1
        except PluginError:
            raise
        except HidetError:
            pass
    return accepted


@pytest.mark.parametrize("mutate", [with_changed_bytes, with_changed_meaning])
@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.long)])
def test_mutants_are_imported_or_refused(tmp_path, mutate, count):
    assert 0 < survivors(tmp_path, mutate, count, lambda path: optimize(load_graph(path, CPU))) < count


@pytest.mark.long
def test_mutants_are_run_or_refused(tmp_path):
    def run(path):
        hidet_core.compile(path).run({"x": randn(2, 2, 4, 4)})

    assert 0 < survivors(tmp_path, with_changed_meaning, 200, run) < 200


@pytest.mark.parametrize(
    ("inputs", "body", "what"),
    [
        (f"float[{','.join('1' * 33)}] x", "y = Neg(x)", "its rank is 33, and the limit is 32"),
        ("float[1] x", "y = Reshape(x, ones)", "the rank of its result is 40, and the limit is 32"),
        (
            "",
            "y = ConstantOfShape(vast)",
            "constant that it computes is 4,000,000,000,000, and the limit is 4,294,967,296",
        ),
        ("", "y = Expand(one, vast)", "constant that it computes is 4,000,000,000,000"),
        ("float[1] x, int64[100000] shape", "y = Expand(x, shape)", "the length of input 1 .* is 100,000"),
    ],
)
def test_limits(inputs, body, what):
    model = make_model(inputs, body, ones=ints(*[1] * 40), vast=ints(10**6, 10**6), one=floats(1))
    with pytest.raises(UnsupportedError, match=what):
        hidet_core.compile(model)


def test_subgraphs_nested_too_deeply():
    model = make_model("bool c", "y = Identity(c)")
    graph = model.graph
    for _ in range(33):
        graph = graph.node.add(op_type="If", input=["c"]).attribute.add(name="then_branch", type=5).g
        graph.name = "branch"
    with pytest.raises(UnsupportedError, match="the nesting of subgraphs and functions is 33, and the limit is 32"):
        from_onnx(model)


def test_names_stay_text(tmp_path):
    marked = 'MARKED "it\'s" */ #error \\\n<b>&amp;</b> %s%n {0} é'
    model = make_model("float[n,2] x, int64[1] i", "_p = Gather(x, i)  y = MatMul(_p, w)", w=randn(2, 2))
    rename = {name: f"{marked}{name}" for name in ("x", "_p", "y", "w")}
    for node in model.graph.node:
        node.name = marked + node.op_type
        node.input[:], node.output[:] = ([rename.get(x, x) for x in names] for names in (node.input, node.output))
    for named in model.graph.input[0], model.graph.output[0], model.graph.initializer[0]:
        named.name = rename[named.name]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = marked
    feeds = {rename["x"]: randn(3, 2), "i": ints(-3)}
    with hidet_core.option.context():
        hidet_core.option.cache_dir(tmp_path)
        compiled = assert_compiles_like_reference(model, feeds)
    sources = [path.read_text() for path in tmp_path.rglob("*.c")]
    assert sources
    assert not any("MARKED" in source for source in sources)
    with pytest.raises(IndexError) as caught:
        compiled.run(feeds | {"i": ints(3)})
    assert repr(marked + "Gather") in str(caught.value)


@pytest.mark.parametrize("batch", [4, "batch"])
def test_shapes_cannot_change_a_size_that_is_written_into_a_reshape(batch):
    def flattening(*shape):
        return make_model("float[1,3,2] x", "_r = Relu(x)  [flat] y = Reshape(_r, shape)", shape=ints(*shape))

    with pytest.raises(
        HidetValueError, match=r"size 1 of 'x'.*'flat' \(Reshape\) has 1 written into its shape \[1, -1\]"
    ):
        hidet_core.compile(flattening(1, -1), shapes={"x": (batch, 3, 2)})
    options = ImportOptions(device=CPU.device, shapes={"x": (batch, 3, 2)})
    for harmless in (-1, 6), (0, -1), (1, -1, 6):
        y = load_graph(flattening(*harmless), options).outputs[0]
        assert [str(size) for size in y.shape[-2:]] == [str(batch), "6"]


def test_shapes_cannot_leave_a_named_size_in_doubt():
    model = make_model("float[n] a, float[n] b, float[n] c", "y = Concat<axis=0>(a, b, c)")
    with pytest.raises(HidetValueError, match="size n both 2 in 'a' and 3 in 'b', so it must give 'c' too"):
        hidet_core.compile(model, shapes={"a": [2], "b": [3]})


@pytest.mark.parametrize(
    "word", [b"source", b"result", b"between", b"weight", b"length", b"label", b"reflect", b"inner"]
)
def test_text_that_is_not_utf8_is_refused(word, tmp_path):
    body = '[label] _between = Pad<mode="reflect">(source, weight)  result = local.F(_between)'
    model = make_model("float[length] source", body, domains=["local"], weight=ints(1, 1))
    function = '<domain: "local", opset_import: ["": 21]> F (x) => (y) { inner = Neg(x)  y = Abs(inner) }'
    model.functions.append(onnx.parser.parse_function(function))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(word, b"\xff" + word[1:]))
    with pytest.raises(HidetValueError, match=f"the text .*xff{word[1:].decode()}' is not UTF-8"):
        from_onnx(tmp_path / "m.onnx")
