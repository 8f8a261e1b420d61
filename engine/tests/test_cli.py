import json

import pytest
from oracle import answers

from ember import kernels
from ember.cli import main


def test_generate_prints_what_transformers_would(model, capsys):
    chats = [[{"role": "user", "content": text}] for text in ("hot", "cold")]
    wanted = answers(model, chats, 12)
    capsys.readouterr()
    assert main(["generate", str(model), "hot", "cold", "--chat", "--max-tokens=12", "--json"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert [a["token_ids"] for a in got] == [a["token_ids"] for a in wanted]
    assert main(["generate", str(model), "hot", "--chat", "--max-tokens=12"]) == 0
    assert capsys.readouterr().out == wanted[0]["text"] + "\n"


def test_the_demo_model_answers_without_a_download(capsys):
    assert main(["generate", "demo", "hot", "cold", "--chat", "--max-tokens=8", "--json"]) == 0
    hot, cold = (answer["token_ids"] for answer in json.loads(capsys.readouterr().out))
    assert len(hot) == len(cold) == 8
    assert hot != cold


def test_selftest_passes_and_names_the_targets(device, capsys):
    assert main(["selftest", "--device", str(device)]) == 0
    printed = capsys.readouterr().out
    assert f"built for {' '.join(kernels.library_for(device).targets)}" in printed
    assert printed.endswith("18 passed, 0 failed\n")


def test_selftest_fails_on_a_wrong_kernel(monkeypatch, capsys):
    right = kernels.silu_and_mul
    monkeypatch.setattr(kernels, "silu_and_mul", lambda x: right(x) * 1.05)
    assert main(["selftest", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.endswith("15 passed, 3 failed\n")


def test_bench_reports_every_kernel(capsys):
    assert main(["bench", "--device", "cpu", "--mib", "1", "--dtype", "float32", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len({row["kernel"] for row in report["kernels"]}) == 6
    for row in report["kernels"]:
        gb_per_s = row["bytes"] / row["ember_us"] / 1000
        assert row["copy_fraction"] == pytest.approx(gb_per_s / report["copy_gb_per_s"])
        assert row["speedup"] == pytest.approx(min(row["torch_us"].values()) / row["ember_us"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate /no/such/folder hi", "is no folder"),
        ("generate MODEL hi --device cuda:99", "has no device cuda:99"),
        ("generate MODEL hi --temperature nan", "from 0 to 2"),
        ("generate MODEL hi --max-tokens 600", "the context holds 512"),
        ("serve MODEL --port 70000", "cannot listen"),
    ],
)
def test_bad_input_exits_with_2(model, capsys, arguments, message):
    assert main([word.replace("MODEL", str(model)) for word in arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_health_fails_without_a_server(capsys, monkeypatch):
    monkeypatch.setenv("EMBER_HTTP_PORT", "1")
    assert main(["health"]) != 0
    assert "no healthy server is at 127.0.0.1:1" in capsys.readouterr().err
