"""`requests=`: lists as people and spreadsheets save them."""

import csv
import json
import random

import pytest

from components.system.errors import RequestError
from pipelines.cli.arguments import parse_arguments
from pipelines.config import request_list
from pipelines.config.composer import Composer
from pipelines.config.job_list import list_jobs
from pipelines.config.overrides import entries_of
from pipelines.config.request_list import read_rows

CLEAN = (
    'prompt,seed,duration,first_frame\n"A ball, red",1,1.5,\n${seed} =1+1 null,,,in/a b.png\n"Say ""hi""; go\non",3,,\n'
)
SEMICOLONS = (
    'prompt;seed;duration;first_frame\nA ball, red;1;1,5;\n${seed} =1+1 null;;;in/a b.png\n"Say ""hi""; go\non";3;;\n'
)
ROWS = [
    {"prompt": "A ball, red", "seed": 1, "duration": 1.5},
    {"prompt": "${seed} =1+1 null", "first_frame": "in/a b.png", "seed": None},
    {"prompt": 'Say "hi"; go\non', "seed": 3},
]
SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons and decimal commas": SEMICOLONS.encode(),
    "tabs in UTF-16": SEMICOLONS.replace(";", "\t").replace("\t go", "; go").encode("utf-16"),
    "headers in another case": CLEAN.replace(
        "prompt,seed,duration,first_frame", "Prompt, SEED ,Duration,First Frame"
    ).encode(),
    "empty rows and columns": (CLEAN.replace("frame\n", "frame,,\n,,,\n\n") + ",,,\n").encode(),
    "a title": ("My prompts, second try\n\n" + CLEAN).encode(),
    "a separator line": ("sep=;\n" + SEMICOLONS).encode(),
    "JSON lines": "\n\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
}


@pytest.fixture
def jobs(tmp_path):
    def settings(content, *words):
        (tmp_path / "list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        composer, overrides = Composer(), parse_arguments([f"requests={tmp_path / 'list.csv'}", *words]).overrides
        return [job.settings(composer) for job in list_jobs(composer, overrides)]

    return settings


@pytest.mark.parametrize("name", SAVED)
def test_a_list_gives_the_same_jobs_however_it_was_saved(jobs, tmp_path, name):
    requests = [job.request for job in jobs(SAVED[name], "seed=9")]
    assert [(own.prompt, own.seed, own.duration, own.first_frame) for own in requests] == [
        ("A ball, red", 1, 1.5, None),
        ("${seed} =1+1 null", 9, None, str(tmp_path / "in/a b.png")),
        ('Say "hi"; go\non', 3, None, None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,sead\na,1\n", "row 2: the column 'sead' is no setting. Did you mean seed"),
        ("prompt,seed\na,1\nb, and c,2\n", "row 3: '2' is in no column"),
        ('prompt,seed\n"a,1\nb,2\n', "row 2: a quote is not closed"),
        ("prompt,seed\na,1\nb,many\n", "row 3: .*seed"),
        ("prompt,model._target_\na,os.system\n", "'model._target_' is no setting"),
        ("prompt,Prompt\na,b\n", "twice"),
        ("prompt,output_dir\na,b\n", "whole sweep"),
        ("a ball\nanother\n", "no header"),
        ("prompt,seed\n", "no jobs"),
        ('{"prompt": "a"}\n{"prompt": \n', "row 2 is not JSON"),
        ("prompt\ncafé\n".encode("cp1252"), "UTF-8"),
        ("seed\n" + "1\n" * 10_001, "limit of 10,000 rows"),
        ('{"seed": 1}\n' * 10_001, "limit of 10,000 rows"),
        ('prompt,seed\n"Stop, now!" he shouts,1\n', "row 2: a quote is not closed"),
        ('prompt,seed\n"a,1\n"b",2\n', "row 2: a quote is not closed"),
        ('prompt,seed\n"a\nb",1\n\nTotal,1\n', "row 4: 'Total' looks like a total"),
        ("first_frame,prompt\n,a\nTotal,\n", "row 3: 'Total'"),
        ("```csv\nfirst_frame,prompt\n,a\n```\n", "row 4: '```'"),
        ("prompt\na\n# the second day\n", "row 3: .* a comment"),
        ("prompt,seed\n#REF!,1\n", "row 2: #REF! is a spreadsheet's error"),
        ("prompt,seed\na,1.23457E+11\n", "row 2: .*seed"),
        (b"PK\x03\x04\x14\0\xff", r"is a spreadsheet.*\.xlsx.* Export it as CSV"),
        ('[\n {"prompt": "a"}\n]', "is a JSON array"),
        ('{"prompt": "a", "prompt": "b"}', "row 1: the column 'prompt' is there twice"),
        ('{"prompt": ["a", "b"]}', "row 1: prompt must be one text"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_fault_is_named_with_its_row(jobs, content, message):
    with pytest.raises(RequestError, match=message):
        jobs(content)


def test_a_sweep_multiplies_the_list_and_a_cell_may_choose_a_group(jobs):
    listed = jobs("prompt,adapter,adapter.strength\na,,\nb,turbo_lora,0.5\n", "-m", "seed=1,2")
    assert [(job.request.prompt, job.request.seed, [a.strength for a in job.adapters]) for job in listed] == [
        (prompt, seed, strengths) for seed in (1, 2) for prompt, strengths in (("a", []), ("b", [0.5]))
    ]


def rows_of(path):
    return [cells for _, cells in read_rows(path, lambda key: key in ("prompt", "seed"))]


@pytest.mark.parametrize("prompt", ['"Stop!" he shouts', 'A 5" disk', 'He says "go"', '"Up" or "down"'])
def test_a_cell_with_quotes_is_read_as_typed(tmp_path, prompt):
    (tmp_path / "list.csv").write_text(f'prompt,seed\n{prompt},1\n "a, b" , 2\n')
    assert rows_of(tmp_path / "list.csv") == [{"prompt": prompt, "seed": "1"}, {"prompt": "a, b", "seed": "2"}]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_a_csv_writer_saves_is_read_back(tmp_path, delimiter, quoting):
    generator = random.Random(0)
    prompts = ["".join(generator.choices('a",;\t\n é', k=8)).strip() or "a" for _ in range(500)]
    rows = [{"prompt": prompt, "seed": str(seed)} for seed, prompt in enumerate(prompts)]
    with (tmp_path / "list.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "seed"], delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
    assert rows_of(tmp_path / "list.csv") == rows


@pytest.mark.parametrize(
    "content", ["seed,duration\n1.0,15E-01\n", "seed;duration\n1,00;1,50E+00\n", '{"seed": 1.0, "duration": 15e-1}']
)
def test_numbers_are_read_as_spreadsheets_spell_them(jobs, content):
    (job,) = jobs(content)
    assert (job.request.seed, job.request.duration) == (1, 1.5)


def test_a_huge_list_is_refused_before_it_is_all_parsed(tmp_path, monkeypatch):
    parsed, row = [], request_list._CsvRow
    monkeypatch.setattr(request_list, "_CsvRow", lambda *fields: parsed.append(1) or row(*fields))
    (tmp_path / "list.csv").write_text("prompt,seed\n" + "a,1\n" * 1_000_000)
    with pytest.raises(RequestError, match="limit of 10,000 rows"):
        rows_of(tmp_path / "list.csv")
    assert len(parsed) < 40_000


def test_the_work_on_a_list_of_files_grows_in_step_with_it():
    def look_ups(count):
        names, asked = [f"a, {number}.png" for number in range(count)], []
        assert entries_of(f"[{','.join(names)}]", lambda name: asked.append(name) or name in names) == names
        return len(asked)

    assert look_ups(400) < 2.2 * look_ups(200)
