"""Write `verify`'s results as JUnit XML."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kpatch.checks.result import CheckResult
from kpatch.cli.shared.terminal import escape_control_characters


def write_junit(path: Path, checks: Sequence[CheckResult]) -> None:
    suite = ElementTree.Element(
        "testsuite",
        name="kpatch verify",
        tests=str(len(checks)),
        failures=str(sum(not check.is_ok for check in checks)),
        errors="0",
        skipped=str(sum(not check.needed for check in checks)),
    )
    for check in checks:
        # XML cannot represent most control characters.
        name, detail = (
            escape_control_characters(check.name),
            escape_control_characters(check.detail),
        )
        case = ElementTree.SubElement(suite, "testcase", classname="kpatch.verify", name=name)
        if check.status == "passed":
            ElementTree.SubElement(case, "system-out").text = detail
        else:
            headline = f"{check.status}: {detail}".splitlines()[0]
            tag = "failure" if check.needed else "skipped"
            ElementTree.SubElement(case, tag, message=headline).text = detail
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True) + b"\n")
