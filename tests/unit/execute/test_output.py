from concurrent.futures import ThreadPoolExecutor

import pytest
from support import make_wheel, write

from kiln.errors import InputError
from kiln.execute.output import check_writable, make_receipt, write_output
from kiln.execute.results import Facts, Output, Results, StoredFiles
from kiln.plan.planner import Request, make_plan
from kiln.receipt import Receipt
from kiln.stack.load import load
from kiln.stack.lock import Lock
from kiln.store.protocol import Entry, Record
from kiln.wheels.metadata import summary_of


def results_for(project, version):
    plan = make_plan(load(None, project), Lock(), Request("cpu", target="gamma"), {})
    folder = project / version
    wheel = make_wheel(folder / f"wheels/gamma-{version}-py3-none-any.whl", {})
    record = Record(step="gamma", builder="bake", seconds=1, inputs={})
    files = StoredFiles.of(Entry(record.of(folder), folder))
    return Results(plan, "bake", {"gamma": Output(Facts(wheel=summary_of(wheel)), files)})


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


def test_builds_that_race_for_one_folder_leave_one_whole_result(project):
    out, builds = project / "out", [results_for(project, str(n)) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: write_output(out, each, make_receipt(each, {}, {}), {}), builds))
    (wheel,) = Receipt.model_validate_json((out / "receipt.json").read_text()).wheels
    assert listing(out) == [".kiln-output", "receipt.json", f"wheels/{wheel.filename}"]


def test_what_a_killed_build_was_copying_goes_before_the_next_is_planned(project):
    out = write(project / "out", {".partial-x/0": "", ".partial-x/1": "", ".partial-y/mine": ""})
    check_writable(out)
    assert listing(out) == [".partial-y/mine"]


@pytest.mark.parametrize("garbage", [b"\xff\xfe", b"wheels/\0"])
def test_a_garbled_list_of_kilns_files_is_named(tmp_path, garbage):
    (write(tmp_path, {"receipt.json": "{}"}) / ".kiln-output").write_bytes(garbage)
    with pytest.raises(InputError, match=r"\.kiln-output is damaged"):
        check_writable(tmp_path)
