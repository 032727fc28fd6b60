import bitlathe as bl
import bitlathe.lang as T
import pytest

torch = pytest.importorskip("torch")


@bl.kernel
def add(x: T.Tensor[T.any, 1], y: T.Tensor[T.any, 1], step: T.const, times: T.int32 = 1, shift: T.float32 = 0.5):
    assert x.shape == y.shape
    with T.grid(T.cdiv(len(x), step)) as block:
        for i in range(block * step, min((block + 1) * step, len(x))):
            y[i] += x[i] * T.float32(times) + shift


@bl.kernel
def gather(x: T.Tensor[T.any, 1], ids: T.Tensor[T.any, 1], out: T.Tensor[T.float32, 1] = None):
    assert x.dtype == T.float32 or x.dtype == T.float64
    assert ids.dtype == T.int32
    with T.grid(1):
        (x if out is None else out)[0] = x[ids[0]]
        if x.dtype == T.float64:
            ids[0] = 0


def mutated(operator):
    return [argument.name for argument in operator.default._schema.arguments if argument.is_write]


@pytest.mark.parametrize("name", ["plain", "tuned"])
def test_an_operator_passes_opcheck_and_compiles(name):
    if name == "plain":
        operator = add.as_operator("tests::plain", step=4)
    else:
        operator = bl.autotune(step=[4, 8])(add).as_operator("tests::tuned")
    assert mutated(getattr(torch.ops.tests, name)) == ["y"]
    x = torch.arange(10.0)
    torch.library.opcheck(operator, (x, torch.ones(20)[::2], 2))

    def twice(x):
        y = torch.ones_like(x)
        operator(x, y)
        operator(x, y, times=len(x), shift=1.0)
        return y * 2

    compiled = torch.compile(twice, fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x), 22 * x + 5) and torch.equal(compiled(x[:5]), 12 * x[:5] + 5)


def test_writes_that_depend_on_the_arguments():
    operator = gather.as_operator("tests::gather")
    assert mutated(torch.ops.tests.gather) == ["x", "out"]
    x, ids = torch.arange(4.0), torch.tensor([3], dtype=torch.int32)
    operator(x, ids)
    assert x[0] == 3 and x._version == 1
    with pytest.raises(ValueError, match="ids is read-only, but gather writes it"):
        operator(x.double(), ids)


@pytest.mark.parametrize(
    ("name", "constants", "message"),
    [
        ("add", {"step": 4}, "like 'my_library::name'"),
        ("tests::add", {}, "'step' has no default"),
        ("tests::add", {"step": 4, "steps": 4}, "no constant 'steps'"),
    ],
)
def test_mistakes(name, constants, message):
    with pytest.raises(ValueError, match=message):
        add.as_operator(name, **constants)
