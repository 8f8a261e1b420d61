import pytest
from support import make_wheel, write

from kiln.build.output import write_output
from kiln.build.receipt import make_receipt
from kiln.build.results import Results
from kiln.plan.planner import Request, make_plan
from kiln.receipt import Receipt
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store.protocol import Entry, Record


def results_for(project, version):
    plan = make_plan(load(None, project), Lock(), Request("cpu", target="gamma"), {})
    folder = project / version
    make_wheel(folder / f"wheels/gamma-{version}-py3-none-any.whl", {})
    record = Record(step="gamma", builder="bake", seconds=1, inputs={})
    results = Results(plan, "bake")
    results.add("gamma", Entry(record.of(folder), folder))
    return results


def listing(out):
    return sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())


def test_an_earlier_builds_wheels_go_and_the_users_files_stay(project):
    out = write(project / "out", {"wheels/mine.whl": "", "notes": ""})
    for version in ("1", "2"):
        results = results_for(project, version)
        write_output(out, results, make_receipt(results, {}, {}), {})
    wheel = "gamma-2-py3-none-any.whl"
    assert listing(out) == [
        ".kiln-output",
        "notes",
        "receipt.json",
        f"wheels/{wheel}",
        "wheels/mine.whl",
    ]
    assert (
        Receipt.model_validate_json((out / "receipt.json").read_text()).wheels[0].filename == wheel
    )


def test_a_failed_copy_leaves_the_earlier_output_whole(project):
    out, first, second = project / "out", results_for(project, "1"), results_for(project, "2")
    write_output(out, first, make_receipt(first, {}, {}), {})
    before = listing(out), (out / "receipt.json").read_text()
    with pytest.raises(FileNotFoundError):
        write_output(out, second, make_receipt(second, {}, {}), {"base.tar": project / "gone"})
    assert (listing(out), (out / "receipt.json").read_text()) == before
