"""Rules of the source that no linter checks."""

import ast
import re

import grimp
import pytest

from tests.manual import ROOT

FOLDERS = ("tpugraphs", "benchmarks", "examples")
SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}
INTERNALS = "tpugraphs/xla/internals/"
PUBLIC_IN_PYTHON = {"_replace", "_asdict", "_make", "_fields", "_exit"}
VAGUE_NAMES = {"own", "each", "found"}
NETWORKS = {"tgraph", "paper-gcn", "paper-sage", "paper-sage-late", "TGraph", "CostGnn"}


def foreign_privates(tree):
    """Private names that a module reads or imports, but does not itself define."""
    own, used = set(PUBLIC_IN_PYTHON), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                own.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                own.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                own.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=str(name)):
                used.add(name)
    return {name for name in used - own if name.startswith("_") and not name.endswith("_")}


def test_the_check_finds_private_members():
    code = "from a import _b\nclass C:\n def _d(self): self._d(); x._e; replace(x, _f=1)"
    assert foreign_privates(ast.parse(code)) == {"_b", "_e", "_f"}


def test_no_module_touches_the_private_members_of_another():
    # One folder holds all that reaches into JAX, and one file all that reaches into MaxText.
    exempt = (INTERNALS, "benchmarks/maxtext_worker.py")
    ours = {name: tree for name, tree in SOURCES.items() if not name.startswith(exempt)}
    assert {name: found for name, tree in ours.items() if (found := foreign_privates(tree))} == {}


@pytest.mark.parametrize("network", sorted(NETWORKS))
def test_a_built_in_network_is_named_only_where_it_is_defined_or_listed(network):
    naming = {
        name.rpartition("/")[2]
        for name, tree in SOURCES.items()
        if name.startswith("tpugraphs/") and repr(network) in ast.dump(tree)
    }
    assert len(naming) == 1
    assert naming < {"network.py", "gnn.py", "published.py"}


def test_one_folder_alone_imports_jaxs_internals_and_one_file_starts_processes():
    def importing(pattern):
        return {
            name
            for name, tree in SOURCES.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom) and name.startswith("tpugraphs/")
            if re.search(pattern, ast.unparse(node))
        }

    assert {name.rpartition("/")[0] + "/" for name in importing(r"jaxlib|jax\._src")} == {INTERNALS}
    assert importing("subprocess|multiprocessing") == {"tpugraphs/base/children.py"}


def test_timing_and_ranking_know_nothing_of_each_other():
    """`make lint` also checks the order of all the parts, and that there is no circle."""
    graph = grimp.build_graph("tpugraphs", cache_dir=None)
    halves = "tpugraphs.timing", "tpugraphs.ranking"
    assert not [
        pair for pair in (halves, halves[::-1]) if graph.chain_exists(*pair, as_packages=True)
    ]
    assert all(
        graph.chain_exists(half, "tpugraphs.gnn.trainer", as_packages=True) for half in halves
    )


COST_FOLDERS = ("compiler/", "hardware/", "timing/costs/", "timing/model/")
NOT_COSTS = {
    "compiler/gpu.py",  # It tells XLA the limits of CUDA.
    "hardware/device_files.py",  # It checks that a user's figures are plausible.
    # These define the inputs and the shape of a network, which a stored model's version pins.
    "timing/model/features.py",
    "timing/model/gpu_features.py",
    "timing/model/loop_features.py",
    "timing/model/network.py",
}
# These are arithmetic, widths in bits, conversions of units, or guards against dividing by zero.
PLAIN_NUMBERS = {0, 0.5, 1, 2, 3, 4, 8, 32, 64, 100, 128, 1e-6, 1e-9, 1e9, 1e-30}
# These named numbers are limits on input or on our own work, or describe a format or an algorithm.
HARMLESS_NAME = re.compile(
    r"_?(MOST|LEAST)_(DEVICES|ENUMERATED|NETWORK)|.*(TIMEOUT|COMPILER|POLL\w*)_SECONDS"
    r"|_CACHED_|_THREEFRY_|_MORE_THAN_ONE_COPY|_PARAMETER_STEP|_PRESETS|_Rate|_Count"
)


def stray_numbers(node):
    """Returns the numbers in some code that might decide an estimate."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) if HARMLESS_NAME.match(name):
            return set()
        case ast.Call(func=ast.Name(id="Field" | "lru_cache" | "round")):
            return stray_numbers(node.args[0]) if node.func.id == "round" else set()
        case ast.BinOp(left=ast.Constant(value=2), op=ast.Pow(), right=ast.Constant(value=20 | 30)):
            return set()
        case ast.Subscript(slice=ast.Slice()):
            return stray_numbers(node.value)
        case ast.Constant(value=int() | float() as number):
            return {number} - PLAIN_NUMBERS
    return set().union(*map(stray_numbers, ast.iter_child_nodes(node)))


def test_the_check_finds_stray_numbers():
    code = "_RATE = 0.7\n_CACHED_SHAPES = 99\nseconds = 2 * size / 2**20 + round(1.3 * x, 9)"
    assert stray_numbers(ast.parse(code)) == {0.7, 1.3}


def test_cost_code_takes_its_numbers_from_the_tables():
    trees = {name.removeprefix("tpugraphs/"): tree for name, tree in SOURCES.items()}
    names = {name for name in trees if name.startswith(COST_FOLDERS)} - NOT_COSTS
    stray = {name: stray_numbers(trees[name]) for name in names}
    assert {name: numbers for name, numbers in stray.items() if numbers} == {}


def riddles(tree):
    """Yields the lines that bind a vague name, or that do two things at once."""
    loop_tests = {
        part
        for node in ast.walk(tree)
        if isinstance(node, ast.While)
        for part in ast.walk(node.test)
    }
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) if name in VAGUE_NAMES:
                yield node.lineno
            case ast.NamedExpr() if node not in loop_tests:
                yield node.lineno
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                is_swap = sorted(map(ast.unparse, names)) == sorted(map(ast.unparse, values))
                if not is_swap:
                    yield node.lineno


def test_the_check_finds_riddles():
    code = "own = 1\na, b = c, d\na, b = b, a\nif e := f(): pass\nwhile g := f(): pass"
    assert sorted(riddles(ast.parse(code))) == [1, 2, 4]


def test_the_source_takes_one_step_a_line_and_has_no_vague_names():
    lines = [f"{name}:{line}" for name, tree in SOURCES.items() for line in riddles(tree)]
    assert lines == []
