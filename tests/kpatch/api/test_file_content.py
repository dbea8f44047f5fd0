"""Tests for the serialization of a syntax tree by statement and by class member."""

import libcst as cst
import pytest

from kpatch.api.file_content import FileContent

pytestmark = pytest.mark.quick
CLASSES = [
    "class A:\n    pass\n",
    "class A: x = 1\n",
    "# top\n@wrap\nclass A(B):  # pass\n\n    x = 1; y = 2\n\n    # footer\n\n# end\n",
    "def f():\n    pass\nclass A:\n\tdef g(self):\n\t\treturn (1,\n\t\t  2)\n\t# footer\n",
    'class A:\n  """Text\n  pass\n"""\n  class B:\n      pass\n  pass\n',
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("code", CLASSES)
def test_serializes_class_exactly(code, newline):
    data = code.replace("\n", newline).encode()
    assert FileContent("a.py", cst.parse_module(data)).data == data
