"""docs/environment.md lists exactly the environment variables that the source reads or sets."""

import ast
import re

from manual import PAGES, ROOT

UPPER_CASE = re.compile(r"_?[A-Z][A-Z0-9_]+")
# Names in these families often reach `os.environ` through a constant, a table or a helper.
FAMILIES = re.compile(r"_?(BRAIDFLOW|ONEFLOW|TORCH[A-Z]*|SLURM|OMPI?|GLOO|NCCL|GROUP|LOCAL)_\w+")
USED_BY_OTHERS = {"XDG_CACHE_HOME", "PYTHONHASHSEED"}  # By platformdirs, and by Python itself.


def words_in(tree):
    """Yield the upper-case strings and keyword arguments."""
    for node in ast.walk(tree):
        word = node.arg if isinstance(node, ast.keyword) else getattr(node, "value", None)
        if isinstance(word, str) and UPPER_CASE.fullmatch(word):
            yield word


def uses_the_environment(node):
    match node:
        case ast.Call(func=target) | ast.Subscript(value=target):
            return re.match(r"os\.(environ|getenv)\b", ast.unparse(target))
        case ast.Compare(comparators=[target]):
            return ast.unparse(target).startswith("os.environ")
    return False


def variables_in(source):
    tree = ast.parse(source)
    found = set(filter(FAMILIES.fullmatch, words_in(tree)))
    uses = filter(uses_the_environment, ast.walk(tree)) if "os." in source else ()
    return found.union(*map(words_in, uses))


def test_the_table_and_the_source_agree():
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    first_column = re.findall(r"^\| (`.*?) \|", PAGES["environment.md"], re.MULTILINE)
    listed = re.findall(r"`(\w+)`", " ".join(first_column))
    assert sorted(listed) == sorted(USED_BY_OTHERS.union(*map(variables_in, sources)))


def test_each_way_to_use_a_variable_is_found():
    source = """
os.environ.get("AA", "default"), os.getenv("BB"), "CC" in os.environ, "NO_VARIABLE"
os.environ["DD"] = os.environ.update(EE="1")
NAME = "BRAIDFLOW_FF"
"""
    assert variables_in(source) == {"AA", "BB", "CC", "DD", "EE", "BRAIDFLOW_FF"}
