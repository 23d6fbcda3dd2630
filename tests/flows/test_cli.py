"""What the command does without Ray or Prefect."""

import contextlib
import csv
import io
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from flows.cli.arguments import build_parser
from flows.jobs_file import read_jobs
from orbitlib.errors import InputError
from orbitlib.settings import Effect, setting
from tasks.lyapunov.settings import LyapunovJob
from tasks.settings import parse
from tests.pictures import samples, write_folders
from tests.store.writers import publish

_IMPORTS = """
import sys
from flows.cli import main
try:
    print(main(sys.argv[1:]), file=sys.stderr)
finally:
    print(sorted({"torch", "ray", "prefect"} & sys.modules.keys()), file=sys.stderr)
"""


def in_new_process(*words):
    return subprocess.run([sys.executable, "-c", _IMPORTS, *map(str, words)], capture_output=True)


def test_reading_a_store_imports_nothing_heavy(tmp_path):
    publish(tmp_path, 0.25)
    assert in_new_process("--help").stderr == b"[]\n"
    assert in_new_process("runs", tmp_path).stderr == b"0\n[]\n"
    ending = in_new_process("query", tmp_path, "FROM lyapunov", "--format", "parquet")
    assert ending.stderr == b"0\n[]\n"
    assert pq.read_table(io.BytesIO(ending.stdout))["exponent"].to_pylist() == [0.25, 0.25]
    ending = in_new_process("lyapunov", tmp_path / "absent", "--out", tmp_path / "out")
    assert ending.stderr.endswith(b"no such file or folder.\n2\n['prefect']\n")  # its settings


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit cloud.csv --dim 3", "must be below the number of coordinates, which is 3"),
        ("fit cloud.csv --dim 1 --columns x,w", '"w"'),
        ("fit cloud.csv --dim 1 --label class", '"class"'),
        ("fit empty.csv --dim 1", "empty"),
        ("fit few.csv --dim 1", "too few points"),
        ("fit absent.csv --dim 1", "absent.csv"),
        ("fit cloud.csv --columns x,y", "give --dim"),
        ("fit cloud.csv --dim 0", "--dim"),
        ("fit cloud.csv --dim 1 --per-class", "--per-class needs classes"),
        ("fit cloud.csv --manifold few.csv", "few.csv"),
        ("fit cloud.csv --dim 1 --job night", '"night" is a lyapunov job'),
        ("fit cloud.csv --dim 1 --job ../up", "cannot name a job"),
        ("lyapunov splits", "splits/train"),
        ("lyapunov empty.csv", "empty"),
        ("lyapunov notes", "no usable image"),
        ("lyapunov .", "is inside"),
        ("lyapunov splits/train --top-k 65", "--top-k"),
        ("lyapunov splits/train --std 1,2", "one each for red, green and blue"),
        ("lyapunov splits/train --model resnet1001", "Did you mean resnet101?"),
        ("lyapunov splits/train --model resnet18 --weights few.csv", "few.csv"),
        ("lyapunov splits/train --topk 2", "--topk"),
        ("lyapunov s3://key:secret@lab/images", "credentials in a URI"),
        ("ensemble --variances nan", "--variances"),
        ("fit --features-from a --dim 1 --columns x,y", "Leave out --columns, --labels"),
        ("fit --features-from a --dim 1 --labels few.csv", "Leave out --columns, --labels"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_store_alone(
    bare_orbit, tmp_path, monkeypatch, words, cause
):
    monkeypatch.chdir(tmp_path)
    points = np.random.default_rng(0).normal(size=(200, 3))
    for name, rows in (("cloud.csv", points), ("few.csv", points[:3])):
        np.savetxt(name, rows, delimiter=",", header="x,y,z", comments="")
    (tmp_path / "empty.csv").touch()
    write_folders(tmp_path / "notes", [("a", b"text")])
    for split in ("train", "val"):
        write_folders(tmp_path / "splits" / split, samples(1))
    publish(tmp_path / "store", 1.0)

    def stored():
        found = (tmp_path / "store").rglob("*")
        return {path: path.is_file() and path.stat().st_mtime_ns for path in found}

    before = stored()

    line = bare_orbit.refuses(*words.split(), "--out", "store")
    assert cause in line
    assert "secret" not in line
    assert stored() == before


def test_queries_explain_their_faults_and_keep_text_as_text(bare_orbit, tmp_path):
    assert "no store here" in bare_orbit.refuses("query", tmp_path, "SELECT 1")
    publish(tmp_path, 1.0)
    assert "Tables: runs, lyapunov" in bare_orbit.refuses("query", tmp_path, "FROM images")
    assert "Its jobs: night" in bare_orbit.refuses("query", tmp_path, "FROM runs", "--job", "day")
    sql = "SELECT '=A1' AS a, '-7' AS b, -7 AS c, chr(27) || '[2J' AS d, 'inf'::DOUBLE AS e"
    assert bare_orbit.query(tmp_path, sql) == [("=A1", "-7", -7, "\x1b[2J", "inf")]
    assert "\x1b" not in bare_orbit("query", tmp_path, sql).out
    for flags, start in (([], "'=A1,-7,-7,"), (["--verbatim"], "=A1,-7,-7,")):
        sheet = bare_orbit("query", tmp_path, sql, "--format", "csv", *flags).out
        assert sheet.splitlines()[1].startswith(start)


JOB = '[jobs.a]\nkind = "lyapunov"\nimages = "in"\n'
CHECKS = f"{JOB}[jobs.a.checks]\n"
FIT = '[jobs.b]\nkind = "fit"\ndim = 1\nfeatures_from = "a"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{JOB}top_kk = 2", '[jobs.a]: unknown key "top_kk". Did you mean "top_k"?'),
        (f"shedule = 1\n{JOB}", 'Did you mean "schedule"?'),
        ('[jobs.a]\nknid = "fit"', 'Did you mean "kind"?'),
        (f"{JOB}trials = 0", "[jobs.a]: trials: it should be greater"),
        (f'schedule = {{ cron = "0 2 * * *", timezone = "Mars" }}\n{JOB}', "no time zone"),
        (JOB + FIT, "features = true"),
        (FIT, 'there is no job "a"'),
        (f"{CHECKS}x = 'FROM lyapunov WHERE exponnent > 1'", '[jobs.a]: checks: "x": Binder Error'),
        (f"{CHECKS}x = 'FROM fits'", "tables are lyapunov, lyapunov_classes"),
        (f"{CHECKS}x = 'FROM runs; FROM runs'", "one query"),
        (f"""{CHECKS}x = "COPY runs TO 'x.csv'" """, "one query"),
        (f"{CHECKS}x = ''", "one query"),
        (f"{CHECKS}x = 'FROM lyapunov_classes WHERE accuracy < 0.8'", "null without classes"),
        (f"{JOB}top_k = 0\nchecks.x = 'FROM lyapunov WHERE exponent > 1'", "null without top_k"),
        ("[jobs.a", "not valid TOML"),
        ("", "it has no jobs"),
        pytest.param(f"{JOB}mean = {'[' * 5000}{']' * 5000}", "not valid TOML", id="brackets"),
        pytest.param(f"{JOB}seed = {'7' * 5000}", "not valid TOML", id="digits"),
        pytest.param(f"{JOB}# {'x' * 2**20}", "at most 1 MiB", id="size"),
    ],
)
def test_a_wrong_jobs_file_is_refused_before_anything_starts(bare_orbit, tmp_path, text, cause):
    (tmp_path / "jobs.toml").write_text(f'out = "store"\n{text}')
    assert cause in bare_orbit.refuses("run", tmp_path / "jobs.toml")


def test_a_jobs_file_from_windows_has_paths_relative_to_itself(tmp_path):
    text = f'out = "../store"\nseed = 3\n{FIT}{JOB}features = true\nseed = 4\n'
    (tmp_path / "jobs.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    images, fit = read_jobs(str(tmp_path / "jobs.toml")).jobs
    assert (images.images, images.out) == (str(tmp_path / "in"), str(tmp_path.parent / "store"))
    assert (images.seed, fit.seed) == (4, 3)


def test_output_is_utf8_in_an_ascii_locale(tmp_path):
    publish(tmp_path, 0.25)
    command = [sys.executable, "-m", "flows", "query", tmp_path, "SELECT 'caf' || chr(233) AS a"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "café" in subprocess.check_output(command, env=environment).decode()


@pytest.mark.parametrize(
    ("key", "other"),
    [("tolerance", 'kind = "fit"\ndim = 2\nclouds = "a.laz"'), ("depth", 'kind = "ensemble"')],
)
def test_a_shared_key_with_two_meanings_is_refused(bare_orbit, tmp_path, key, other):
    file, value = tmp_path / "jobs.toml", {"tolerance": 0.01, "depth": 9}[key]
    file.write_text(text := f'out = "s"\n{key} = {value}\n{JOB}[jobs.b]\n{other}\n')
    assert f"{key} at the top has several meanings" in bare_orbit.refuses("run", file)
    file.write_text(f"{text}{key} = {2 * value}")
    assert [getattr(job, key) for job in read_jobs(file).jobs] == [value, 2 * value]


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--mean 0.5,0.4,0.3 2026", "mean", (0.5, 0.4, 0.3)),
        ("--mean -0.5 0.4 .3 2026", "mean", None),
        ("--mean -0.5 0.4 .3 photos", "mean", (-0.5, 0.4, 0.3)),
        ("photos --std 2", "std", (2, 2, 2)),
        (
            "--model-args a=1 b=x,y photos --model-args c=[]",
            "model_args",
            {"a": 1, "b": "x,y", "c": []},
        ),
        ('--model-args={"a":1} photos', "model_args", {"a": 1}),
    ],
)
def test_a_list_does_not_swallow_the_input(words, name, value):
    with pytest.raises(InputError, match="IMAGES") if value is None else contextlib.nullcontext():
        flags = vars(build_parser().parse_args(["lyapunov", "--out", "o", *words.split()]))
        job = parse(LyapunovJob, {k: v for k, v in flags.items() if k != "command"})
        assert (getattr(job, name), job.images.rpartition("/")[2] in words) == (value, True)


def test_a_setting_without_an_effect_does_not_load():
    with pytest.raises(TypeError, match="colour has no effect"):

        class Careless(LyapunovJob):
            colour: str = "red"


def test_a_new_setting_changes_a_fingerprint_only_by_its_effect_and_off_its_default():
    class Later(LyapunovJob):
        blur: int = setting(Effect.NUMBERS, "a radius", 0)
        threads: int = setting(Effect.OPERATIONAL, "a count", 1)

    def hashed(kind, **more):
        return kind(images="in", out="out", **more).fingerprinted()

    assert hashed(LyapunovJob) == hashed(Later, threads=2) != hashed(Later, blur=2)


def test_a_label_can_neither_split_a_row_nor_steer_the_terminal(bare_orbit, tmp_path):
    publish(tmp_path, 1.0)
    sql = "SELECT 'a' || chr(13) || '=1+1' AS a, chr(8238) || chr(155) || '2J' AS b"
    sheet = bare_orbit("query", tmp_path, sql, "--format", "csv").out
    assert list(csv.reader(io.StringIO(sheet, newline="")))[1:] == [["a\r=1+1", "\u202e\x9b2J"]]
    for form in ("table", "json"):
        assert not set(bare_orbit("query", tmp_path, sql, "--format", form).out) & set(
            "\r\u202e\x9b"
        )
