"""What a step's container prints, and what kiln reads of it while the step runs."""

import os
import signal
import subprocess
import time

from support import wait_until

from kiln.report.progress import LiveStatus


def test_the_time_left_follows_the_recent_rate_and_not_the_first_hits(script):
    tally = script("console").Tally()
    for done in range(1, 501):
        tally.note(b"[%d/1000] Building\n" % done, done / 100)
    for done in range(501, 561):
        tally.note(b"[%d/1000] Building\n" % done, 5 + (done - 500) * 20)
    counts = {"C/C++": {"hits": 480, "misses": 50}, "HIP": {"hits": 20, "misses": 10}}
    described = tally.describe(counts, 1205)
    assert described.startswith("560/1000, sccache hits 500/560, about 2h 2")


def test_gpu_files_and_others_have_a_rate_each(script):
    tally, now = script("console").Tally(lambda: 100), 0

    def compile_files(first, last, name, seconds):
        nonlocal now
        for done in range(first, last + 1):
            tally.note(b"[%d/1000] Building object %s.o\n" % (done, name), now := now + seconds)
        return tally.describe({}, now)

    assert compile_files(1, 300, b"a.cpp", 3) == "300/1000, over 35m left"
    assert compile_files(301, 390, b"b.hip", 30) == "390/1000, about 35m left"
    assert compile_files(391, 400, b"b.hip", 30) == "400/1000, about 30m left"


def test_the_running_ninja_says_how_many_gpu_files_it_has(script, tmp_path):
    rules = "rule wait\n  command = touch started; sleep 30 # $out\n"
    targets = "".join(f"build {name}.o: wait\n" for name in ("a.hip", "b.cu", "c.cpp", "d.cu"))
    (tmp_path / "build.ninja").write_text(rules + targets)
    with subprocess.Popen(
        ["ninja", "-j", "1", "-C", tmp_path, "a.hip.o", "b.cu.o", "c.cpp.o"]
    ) as ninja:
        wait_until((tmp_path / "started").exists)
        found = script("console").planned_gpu_files()
        ninja.terminate()
    assert found == 2


def test_the_heartbeat_names_a_file_that_compiles_for_long(script):
    progress = script("console")
    with subprocess.Popen(["sh", "-c", "read _", "csrc/endless.cu"], stdin=subprocess.PIPE):
        ((folder, words, _),) = [p for p in progress._processes() if "csrc/endless.cu" in p[1]]
    assert progress.slowest_file([(folder, words, 100.0)]) == ""
    assert progress.slowest_file([(folder, words, 660.0)]) == "endless.cu has compiled for 11m"


def test_one_slow_file_gives_no_time_left(script):
    tally = script("console").Tally()
    for done in range(1, 35):
        tally.note(b"[%d/291] Building\n" % done, done * 8)
    assert "left" in tally.describe({}, 280)
    assert tally.describe({}, 530) == "34/291"


def test_a_second_run_of_ninja_starts_a_new_estimate(script):
    tally = script("console").Tally()
    assert tally.describe({}, 0) == ""
    for now, line in enumerate([b"[1/2] a", b"[2/2] b", b"x[9/9] no count", b"[  1%] c"]):
        tally.note(line, now * 100)
    assert tally.describe({}, 301) == "1%"


def test_a_flood_is_logged_whole_and_printed_at_both_ends(script, tmp_path, capfd):
    console = script("console").Console(tmp_path / "log", ["499999"], clip=True)
    console.run(["seq", "500000"])
    console.say("the end")
    printed = capfd.readouterr().out
    assert len(printed) < 1.1 * (1 << 20)
    assert printed.startswith("+ seq 500000\n1\n2\n")
    assert printed.endswith("499998\n***\n500000\nthe end\n")
    assert (tmp_path / "log").read_text().count("\n") == 500_002


def test_a_command_ends_though_its_child_holds_the_pipe(script, tmp_path):
    started = time.monotonic()
    command = ["sh", "-c", "sleep 60 & printf $!"]
    script("console").Console(tmp_path / "log", []).run(command)
    os.kill(int((tmp_path / "log").read_text().split()[-1]), signal.SIGKILL)
    assert time.monotonic() - started < 30


def test_the_status_is_the_latest_whole_line_of_that_step(tmp_path):
    log, status = tmp_path / "log", LiveStatus("a.b", [tmp_path / "absent", tmp_path / "log"])
    assert status.latest() == ""
    log.write_text("kiln-progress a.b: 1/9\nkiln-progress axb: 5/9\nkiln-progress a.b: 2")
    assert status.latest() == "1/9"
    with log.open("a") as stream:
        stream.write("/9\n" + "other output\n" * 99)
    assert status.latest() == status.latest() == "2/9"
