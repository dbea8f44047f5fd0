"""Every Python name that docs/patch-api.md and docs/hooks.md promise, with its parameter names.

These lists may grow. Removing an entry breaks users' patches, and needs an upgrade step in
CHANGELOG.md.
"""

import inspect
from importlib import import_module

import pytest

from kpatch import Host
from kpatch.testing import plan_snippets

pytestmark = pytest.mark.quick

QUERIES = """
    cls(name,containing) find_cls(name,containing) function(name,containing)
    find_function(name,containing) call(pattern,containing) calls(pattern,containing)
    find_calls(pattern,containing) statement(pattern,containing) statements(pattern,containing)
    find_statements(pattern,containing) expression(pattern,containing)
    expressions(pattern,containing) find_expressions(pattern,containing) contains(pattern)
    enclosing_statement enclosing_function code replace_text(old,new) drift(text)
"""
STATEMENT = f"""{QUERIES}
    insert_before(code) insert_after(code) replace(code) delete() move_before(other)
    move_after(other) matches(pattern) condition
"""
EXPRESSION = f"{QUERIES} replace(code) wrap() matches(pattern)"
KEYWORD_EDITS = "ensure_keyword(name,code) set_keyword(name,code)"
DOCUMENTED_MEMBERS = {
    "kpatch": """
        Tree Host Drift Upstream Inapplicable Check(script,prepare,optional)
        KpatchError(message,hint)
    """,
    "kpatch:Tree": """
        module(path,fallbacks) find_module() exists(path) read(path) read_bytes(path) paths()
        paths_defining(name) package(name) find_package(name) full_path(path) history(path)
        add(path,content) write(path,data) delete(path) install(into) architectures
        add_built(path,build,recipe,summary) bypass(paths,why) add_drift() note(text)
        warn(text,when_env)
    """,
    "kpatch.api.nodes:Module": f"{QUERIES} ensure_import(code) append(code) is_edited",
    "kpatch.api.nodes:Statement": STATEMENT,
    "kpatch.api.nodes:Class": f"{STATEMENT} ensure_field() ensure_method(code) has_field(name)",
    "kpatch.api.nodes:Function": f"""{STATEMENT}
        prepend(code) ensure_decorator(code) ensure_parameter(code) name parameters
        has_decorator(pattern)
    """,
    "kpatch.api.nodes:Expression": EXPRESSION,
    "kpatch.api.nodes:Call": f"{EXPRESSION} {KEYWORD_EDITS} callee positional keyword(name)",
    "kpatch.api.nodes:Calls": KEYWORD_EDITS,
    "kpatch.api.hooks": """
        Hook(name,why,remove_when,shapes,runtime,speed_only,backport)
        Shape(place,edits,takes,in_file) Decorate(code) Prepend(code) Before(pattern,code)
        After(pattern,code) Replace(pattern,code) Wrap(pattern,code) Keyword(pattern,name,code)
        Field(code) Has(pattern,at) module_of(tree,place) find_module_of(tree,place) Runtime(folder)
    """,
    "kpatch.api.hooks:Runtime": "install(tree)",
    "kpatch.api.hooks.declared": """
        around() Call stands_for(former,unless) real(stand_in) exists(stand_in)
        offers(value,stand_in) is_a(value,stand_in) skipped_hooks()
    """,
    "kpatch.api.hooks.declared:Call": "__getitem__() __call__() with_defaults()",
    "kpatch.checks.result": "CheckResult(name,status,detail,needed)",
    "kpatch.checks.http.endpoint:Endpoint": "send(path,body)",
    "kpatch.testing": """
        edit_snippet(source,edit) plan(patch,release,arch) plan_snippets(patch,files,version)
        copy_release(release,folder) fetch_release(release)
    """,
}


@pytest.mark.parametrize("qualified_name", DOCUMENTED_MEMBERS)
def test_documented_members_exist(qualified_name):
    module_name, _, class_name = qualified_name.partition(":")
    module = import_module(module_name)
    owner = getattr(module, class_name) if class_name else module
    for entry in DOCUMENTED_MEMBERS[qualified_name].split():
        name, _, parameter_list = entry.removesuffix(")").partition("(")
        member = getattr(owner, name)
        if parameter_list:
            expected = set(parameter_list.split(","))
            assert expected <= inspect.signature(member).parameters.keys(), entry


def test_host_attributes():
    names = ("python", "root", "cache", "architectures", "progress")
    host = Host(**{name: name for name in names})
    assert [getattr(host, name) for name in names] == list(names)


def test_tree_and_plan_attributes():
    def edit(tree):
        history, architectures = tree.history("envs.py"), tree.architectures
        assert (tree.name, tree.version) == ("vllm", "1.2")
        assert (history.original, len(history.authors)) == (b"A = 1\n", 0)
        assert all(hasattr(architectures, name) for name in ("names", "origin", "named"))
        assert type(tree.module("envs.py").node).__name__ == "Module"
        tree.module("envs.py").statement("A = 1").replace("A = 2")
        tree.note("a note")
        tree.warn("a warning")

    result = plan_snippets(edit, {"vllm/envs.py": "A = 1\n"}, version="1.2")
    assert (result.status, result.reason) == ("pending", "a note")
    assert (len(result.warnings), len(result.files)) == (1, 1)
    assert "+A = 2" in result.diff
    assert result.text("envs.py", package="vllm") == "A = 2\n"
