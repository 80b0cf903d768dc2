import ast
import inspect
import io
import json
import math
import subprocess
import sys

import pytest
from rich.console import Console
from runs import pretrain_arguments

import rtd_jax
from rtd_jax.data.python_prose import paragraphs
from rtd_jax.report import progress
from rtd_jax.report.tables import curves
from rtd_jax.runs.demo import demo


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "rtd_jax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pretrain" in result.stdout
    assert "jax" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--set=train.sequence_length=256", "only 128 positions"),
        ("--set=paralel.mode=jit", "Did you mean 'parallel.mode'"),
        ("--config=smoke:gpu", 'pip install "jax[cuda13]"'),
        ("--config=smoke:tpu", 'pip install "jax[tpu]"'),
        ("--config=smok", "Did you mean 'smoke'"),
        ("--init-generator=some", "needs --init"),
        ("--colour", "unrecognized arguments: --colour"),
    ],
)
def test_a_mistake_is_one_message_and_status_2_before_any_work(
    change, cause, tmp_path, text_file, rtd
):
    status, output, message = rtd(*pretrain_arguments(text_file, tmp_path / "run"), change)
    assert (status, output) == (2, "")
    assert cause in message and len(message.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("prepare absent.txt --out out", "absent.txt"),
        ("prepare empty.txt --out out", "no text"),
        ("tokenizer empty.txt --out .", "not empty"),
        ("pretrain --config smoke --data . --workdir empty.txt", "is a file"),
        ("evaluate ./absent --data empty.txt", "absent"),
        ("pretrain --config smoke --data empty.txt --workdir=", "is empty"),
        ("pretrain --config smoke --data . --workdir .", "its own folder"),
        ("trace . caf\udce9", "not valid UTF-8"),
        ("trace", "--example"),
        ("score .", "TEXT or --input"),
    ],
)
def test_other_mistakes_name_their_cause(arguments, cause, tmp_path, monkeypatch, rtd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    status, _, messages = rtd(*arguments.split())
    assert status == 2 and cause in messages.splitlines()[-1]


def test_tokenizer_and_prepare_give_what_pretrain_makes_itself(tmp_path, text_file, smoke_run, rtd):
    assert rtd("tokenizer", text_file, "--out", tmp_path / "t", "--vocab-size", 512)[0] == 0
    _, output, _ = rtd(
        "prepare", text_file, "--tokenizer", tmp_path / "t", "--out", tmp_path / "c", "--json"
    )
    summary = json.loads(output)
    own = json.loads((smoke_run / "corpus/corpus.json").read_text())["summary"]
    assert summary["documents"] == 600 and summary["unknown_rate"] < 1e-3  # the rarest characters
    assert (summary["tokens"], summary["fingerprint"]) == (own["tokens"], own["fingerprint"])


def test_the_worked_example_gives_the_exact_figures(rtd):
    result = json.loads(rtd("trace", "--example", "--json")[1])
    figures = [round(result[name], 6) for name in ("generator_loss", "discriminator_loss", "loss")]
    assert figures == [1.714798, 0.772334, 40.331518]
    assert result["labels"] == [1, 0, 1, 1, 1]
    shown = " ".join(rtd("trace", "--example")[1].split())
    assert "1.714798 + 50 × discriminator 0.772334 = 40.331518" in shown


def test_a_traces_arrays_add_up_to_its_loss(smoke_run, rtd):
    text = "The value of the expression is returned to the caller of the function."
    trace = json.loads(rtd("trace", smoke_run, "--json", text)[1])
    pairs = list(zip(trace["tokens"], trace["corrupted_tokens"], strict=True))
    assert trace["labels"] == [int(original == shown) for original, shown in pairs]
    assert {i for i, label in enumerate(trace["labels"]) if not label} <= set(
        trace["selected_positions"]
    )
    losses = [
        -math.log(p if label else 1 - p)
        for p, label in zip(trace["original_probabilities"], trace["labels"], strict=True)
    ]
    assert trace["discriminator_losses"] == pytest.approx(losses, abs=1e-5)
    generator = sum(trace["generator_losses"]) / len(trace["selected_positions"])
    assert trace["loss"] == pytest.approx(generator + 50 * sum(losses) / len(losses), rel=1e-5)


@pytest.mark.parametrize(("text", "cause"), [(" ", "nothing to mask"), ("word " * 200, "shorter")])
def test_a_text_that_cannot_be_traced_is_refused(text, cause, smoke_run, rtd):
    status, _, message = rtd("trace", smoke_run, text)
    assert status == 2 and cause in message


def test_an_exported_discriminator_is_traced_and_evaluated_as_its_run_is(smoke_run, tmp_path, rtd):
    assert rtd("export", smoke_run, "--out", tmp_path / "model")[0] == 0
    status, output, messages = rtd("trace", tmp_path / "model", "Some text.", "--json")
    assert status == 0 and "uniformly" in messages
    assert json.loads(output)["generator_loss"] is None  # its replacements are drawn uniformly
    figures = json.loads(
        rtd("evaluate", tmp_path / "model", "--data", smoke_run / "corpus", "--json")[1]
    )
    assert figures["step"] is None and 0 < figures["random_swap_auc"] < 1


def test_an_error_message_does_not_obey_the_users_text(tmp_path, rtd):
    message = rtd("prepare", tmp_path / "\x1b(0[red]x", "--out", tmp_path / "out")[2]
    assert "\\x1b(0[red]x" in message and "\x1b" not in message


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "messages", Console(file=screen, force_terminal=True, width=100))
    with progress.TrainingProgress(40, 100) as bar:
        bar.advance(41)
        bar.advance(42)
    assert "42/100" in screen.getvalue() and " left" in screen.getvalue()


@pytest.mark.slow
def test_the_demo_trains_on_the_standard_librarys_prose(tmp_path, monkeypatch):
    prose = paragraphs()
    assert 500_000 < sum(map(len, prose)) < 3_000_000 and len(set(prose)) == len(prose)
    monkeypatch.setattr("rtd_jax.runs.demo.paragraphs", lambda: prose[:2000])
    result = demo(tmp_path, recipe="smoke")
    screen = Console(file=io.StringIO(), width=100)
    screen.print(curves(result.metrics), result.trace)
    for shown in (f"{result.figures['random_swap_auc']:.3f}", f"{result.trace.loss:.6f}"):
        assert shown in screen.file.getvalue()


def test_every_public_name_has_a_docstring_and_is_imported_for_editors():
    nodes = ast.walk(ast.parse(inspect.getsource(rtd_jax)))
    imports = [x for x in nodes if isinstance(x, ast.ImportFrom) and x.module != "typing"]
    seen = {alias.asname: node.module for node in imports for alias in node.names}
    assert seen == {name: getattr(rtd_jax, name).__module__ for name in rtd_jax.__all__}
    assert all(getattr(rtd_jax, name).__doc__ for name in rtd_jax.__all__)
