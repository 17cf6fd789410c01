"""`whyoom check` as a command. The rules themselves are tested in crates/rules."""

import json
import os
import stat
import sys

import pytest

LEAK = """\
def train(model, loader):
    total = 0  # é
    for batch in loader:
        loss = model(batch)
        loss.backward()
        total += loss  # keep me
    print(total)
"""
MENDED = LEAK.replace("+= loss", "+= loss.detach()")
UNSAFE = "import itertools\n\nstream = itertools.cycle(loader)\n"


def check(shop, *arguments, **options):
    done = shop.whyoom("check", "--output-format", "json", *arguments, **options)
    return done.returncode, json.loads(done.stdout)


def files(report, key="diagnostics"):
    return [entry["file"] for entry in report[key]]


def notebook(*sources):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["total += loss"]}]
    for source in sources:
        lines = source.splitlines(keepends=True)
        cells.append({"cell_type": "code", "metadata": {"x": 1.50}, "outputs": [], "source": lines})
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1, ensure_ascii=False)


def test_a_finding_has_its_place_and_a_patch_that_git_applies(shop):
    script = shop.write("my code/train.py", LEAK)
    status, report = check(shop)
    [found] = report["diagnostics"]
    assert (status, report["schema"]) == (1, 1)
    place = [found[key] for key in ("rule", "file", "cell", "line", "column", "safe")]
    assert place == ["graph-kept", "my code/train.py", None, 6, 9, True]
    assert shop.call("git", "apply", input=found["patch"]).returncode == 0
    assert script.read_text() == MENDED
    assert check(shop) == (0, {"schema": 1, "diagnostics": [], "errors": []})


def test_the_code_is_never_run(shop):
    shop.write("train.py", "open('ran', 'w')\n" + LEAK)
    assert check(shop)[0] == 1
    assert not (shop.folder / "ran").exists()


SPELLINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: ("# -*- coding: latin-1 -*-\n" + text).encode("latin-1"),
    "gbk": lambda text: ("# coding=gbk\n" + text.replace("total", "损失")).encode("gbk"),
    "cp437": lambda text: ("#!/bin/python\n# vim: set fileencoding=cp437 :\n" + text).encode("cp437"),
    # Python reads both spellings of this character, and writes only the other one.
    "cp932": lambda text: b"# coding: cp932\n# \x87\x90\n" + text.replace("é", "e").encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_fix_changes_nothing_else(shop, spelling):
    script = shop.folder / "real.py"
    script.write_bytes(SPELLINGS[spelling](LEAK))
    script.chmod(0o751)
    (shop.folder / "link.py").symlink_to("real.py")
    assert shop.whyoom("check", "--fix", "link.py").returncode == 0
    assert script.read_bytes() == SPELLINGS[spelling](MENDED)
    assert stat.S_IMODE(script.stat().st_mode) == 0o751
    assert sorted(os.listdir(shop.folder)) == ["link.py", "real.py"]


@pytest.mark.parametrize("tool", ["git apply", "patch -p1"])
def test_the_diff_applies_however_files_are_saved(shop, tool):
    for name, spell in SPELLINGS.items():
        (shop.folder / f"my {name}.py").write_bytes(spell(LEAK))
    diff = shop.whyoom("check", "--diff", text=False).stdout
    assert shop.call(*tool.split(), input=diff, text=False).returncode == 0
    patched = {name: (shop.folder / f"my {name}.py").read_bytes() for name in SPELLINGS}
    assert patched == {name: spell(MENDED) for name, spell in SPELLINGS.items()}


def test_a_mistake_is_reported_in_the_file_that_has_it(shop):
    meter = "class Meter:\n    def add(self, value):\n        self.sum += value\n"
    shop.write("src/tools/meter.py", meter + "        return self.sum\n")
    for name in ("pretrain.py", "train.py"):
        loop = LEAK.replace("total = 0", "total = Meter()").replace("total += loss", "total.add(loss)")
        shop.write(name, "from tools.meter import Meter\n" + loop)
    [found] = check(shop)[1]["diagnostics"]
    assert (found["file"], found["line"], found["safe"]) == ("src/tools/meter.py", 3, False)
    assert check(shop, "train.py")[0] == 0
    # A meter that only stores is not at fault: each call that hands it a graph is.
    shop.write("src/tools/meter.py", meter)
    assert [found["file"] for found in check(shop)[1]["diagnostics"]] == ["pretrain.py", "train.py"]


def test_an_evaluation_is_spared_where_another_file_calls_it_without_gradients(shop):
    shop.write(
        "scores.py",
        "def score(model, loader):\n    model.eval()\n    for x in loader:\n        print(model(x).max())\n",
    )
    assert files(check(shop)[1]) == ["scores.py"]
    loop = "import torch, scores\nfor x in loader:\n    model(x).backward()\n"
    shop.write("train.py", loop + "with torch.no_grad():\n    scores.score(model, loader)\n")
    assert files(check(shop)[1]) == []
    shop.write("tune.py", loop + "scores.score(model, loader)\n")
    assert files(check(shop)[1]) == ["scores.py"]


def test_a_line_is_not_added_at_the_end_of_a_block_that_another_patch_indents(shop):
    start = "import torch, matplotlib.pyplot as plt\nmodel = torch.nn.Linear(2, 2)\nmodel.eval()\n"
    shop.write("show.py", start + "for x in loader:\n    print(model(x))\n    plt.figure().savefig('x')\n")
    found = [(entry["rule"], entry["safe"]) for entry in check(shop)[1]["diagnostics"]]
    assert found == [("eval-with-grad", True), ("figure-not-closed", None)]


TRAINING = """\
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total, losses, extras = 0, [], 0
for step, x in enumerate(loader):
    extra = 0.0
    if step % 2:
        extra = model(x).abs().mean()
    loss = model(x).square().mean() + extra
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss
    losses.append(loss)
    extras += extra
    torch.cuda.empty_cache()
model.eval()
for x in loader:
    print(model(x).sum().item())
print(total.item(), extras.item(), [loss.item() for loss in losses], model.weight.grad.tolist())
"""


def test_fix_applies_what_it_listed_and_the_program_computes_the_same(shop):
    shop.write("before.py", TRAINING)
    script = shop.write("train.py", TRAINING)
    safe = [found["safe"] for found in check(shop, "train.py")[1]["diagnostics"]]
    assert safe == [True, True, False, True, True]
    assert "--fix mends 4." in shop.whyoom("check", "train.py").stderr
    assert "1 finding in 1 file. Fixed 4." in shop.whyoom("check", "--fix", "train.py").stderr
    assert "extras += extra\n" in script.read_text()
    both = shop.call(sys.executable, "-c", "import before; print('---'); import train")
    before, after = both.stdout.split("---\n")
    assert (both.returncode, before) == (0, after)


def test_an_unsafe_patch_is_shown_but_not_applied(shop):
    script = shop.write("train.py", UNSAFE)
    assert shop.whyoom("check", "--fix").returncode == 1
    assert "+stream = (batch for _ in itertools.count()" in shop.whyoom("check", "--diff").stdout
    assert script.read_text() == UNSAFE


def test_a_read_only_file_is_left_alone(shop):
    script = shop.write("train.py", LEAK)
    script.chmod(0o444)
    done = shop.whyoom("check", "--fix")
    assert (done.returncode, script.read_text()) == (2, LEAK)
    assert "permissions" in done.stderr


def test_standard_input(shop):
    assert files(check(shop, "-", input=LEAK)[1]) == ["-"]
    assert check(shop, "-", input=notebook(LEAK))[1]["diagnostics"][0]["cell"] == 2
    assert shop.whyoom("check", "--fix", "-", input=LEAK).stdout == MENDED
    assert shop.whyoom("check", "--fix", "-", input="def (").stdout == "def ("


def test_folders_follow_gitignore_and_settings(shop):
    for name in ["a.py", "build/b.py", "env/lib/c.py", "old/d.py", "quiet/e.py", "notes.txt"]:
        shop.write(name, LEAK)
    shop.write(".gitignore", "build/\n")
    shop.write("env/pyvenv.cfg", "")
    shop.write("pyproject.toml", '[tool.whyoom]\nexclude = ["old/"]\n')
    shop.write("quiet/pyproject.toml", '[tool.whyoom]\nignore = ["graph-kept"]\n')
    assert files(check(shop)[1]) == ["a.py"]
    assert files(check(shop, "build", "a.py", "./a.py", "old/d.py")[1]) == ["a.py", "build/b.py"]


@pytest.mark.parametrize("setting", ['ignore = ["graph-kep"]', "ignores = []", "ignore = ["])
def test_a_mistaken_setting_is_an_error(shop, setting):
    shop.write("train.py", LEAK)
    shop.write("pyproject.toml", f"[tool.whyoom]\n{setting}\n")
    done = shop.whyoom("check")
    assert done.returncode == 2
    assert "pyproject.toml" in done.stderr


def test_a_notebook_is_one_program_and_keeps_its_layout(shop):
    def cells(stored):
        loop = "%%time\nfor batch in loader:\n    loss = model(batch)\n    loss.backward()\n"
        return notebook("!nvidia-smi\ntotal = 0 # é", "%%bash\nfor x; do", "pip install torch", loop + stored)

    path = shop.write("train.ipynb", cells("    total += loss"))
    status, report = check(shop)
    assert (status, [(found["cell"], found["line"]) for found in report["diagnostics"]]) == (1, [(5, 5)])
    assert shop.whyoom("check", "--fix").returncode == 0
    assert path.read_text() == cells("    total += loss.detach()")


def test_bad_files_are_reported_and_the_rest_checked(shop):
    bad = {
        "brackets.py": ("(" * 200_000 + "x" + ",)" * 200_000 + " = 1", "500 levels"),
        "calls.py": ("x" + ".f()" * 200_000, "500 levels"),
        "cell.ipynb": (notebook("def (", LEAK), "syntax error"),
        "cut.ipynb": ('{"cells": [', "not a notebook"),
        "huge.py": ("x = 1\n" * 1_500_000, "8 MiB"),
        "lambdas.py": ("x = " + "lambda: " * 100_000 + "1", "500 levels"),
        "minus.py": ("x = " + "-" * 200_000 + "1", "500 levels"),
        "sum.py": ("x = 1" + " + 1" * 200_000, "500 levels"),
        "syntax.py": ("x = 1\ndef (", "syntax error"),
    }
    for name, (text, _) in bad.items():
        shop.write(name, text)
    shop.write("train.py", LEAK)
    (shop.folder / "undeclared.py").write_bytes(LEAK.encode("latin-1"))
    status, report = check(shop, ".", "missing.py")
    assert (status, files(report)) == (2, ["cell.ipynb", "train.py"])
    errors = {error["file"]: error["message"] for error in report["errors"]}
    assert "name its encoding in a coding line" in errors.pop("undeclared.py")
    assert "cannot be read" in errors.pop("missing.py")
    assert {name: bad[name][1] in message for name, message in errors.items()} == dict.fromkeys(bad, True)


def test_names_and_source_stay_text_in_every_format(shop):
    name = "a,b\n::error::\x1b[2J.py"
    shop.write(name, LEAK.replace("keep me", "\x1b]0;title\x07"))
    outputs = {
        form: shop.whyoom("check", "--output-format", form, env={"CLICOLOR_FORCE": "1"}).stdout
        for form in ("text", "json", "sarif", "github")
    }
    assert not any("\x1b[2J" in output or "\x07" in output for output in outputs.values())
    assert json.loads(outputs["json"])["diagnostics"][0]["file"] == name
    [command] = outputs["github"].splitlines()
    assert command.startswith("::warning title=whyoom (graph-kept),file=a%2Cb%0A%3A%3Aerror")
    [run] = json.loads(outputs["sarif"])["runs"]
    [result] = run["results"]
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    location = result["locations"][0]["physicalLocation"]
    assert location["artifactLocation"]["uri"] == "a%2Cb%0A%3A%3Aerror%3A%3A%1B%5B2J.py"
    assert location["region"] == {"startLine": 6, "startColumn": 9}
