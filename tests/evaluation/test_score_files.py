"""CSV dialects for ``identify --scores``, and name matching across letter case and Unicode normalization."""

import json
import unicodedata

import pytest
from fixtures import get_cli_error, load_photo_crop, run_cli, write_frames

from realatm.data.layouts import find_cases
from realatm.evaluation.external_results import find_results
from realatm.evaluation.identification import IdentificationDataset, read_scores

HEADER, ROWS = "probe,Zoé Roy,ben\n", "Zoé Roy,0.9,-0.1\nben,0.6,0.5\n"
DECOMPOSED_NAME = unicodedata.normalize("NFD", "Zoé")
SEMICOLON_CSV = (HEADER + ROWS).replace(",", ";").replace(".", ",")
EQUIVALENT_FILES = {
    "letter case": HEADER.upper() + ROWS,
    "decomposed accent": HEADER + ROWS.replace("Zoé", DECOMPOSED_NAME),
    "no-break space": HEADER + ROWS.replace(" ", "\N{NO-BREAK SPACE}"),
    "minus sign": HEADER + ROWS.replace("-", "\N{MINUS SIGN}"),
    "title": "Match scores, roof camera, May 3, 2026\n\n" + HEADER + ROWS,
    "export details": "System,ArcFace,v2\nThreshold,0.4,0.6\n,gallery,gallery\n" + HEADER + ROWS,
    "sep line": "sep=,\r\n" + HEADER + ROWS,
    "sep line and title": "\ufeffsep=;\nScores, by probe, by identity;;\n" + SEMICOLON_CSV,
    "other delimiter": "sep=|\n" + (HEADER + ROWS).replace(",", "|"),
    "title above semicolons": "Scores, by probe, by identity\n" + SEMICOLON_CSV,
    "numeric identities": "Session,3,4\n,1,2\n1,0.9,-0.1\n2,0.6,0.5\n",
    "annotation column": "probe,file,Zoé Roy,ben\nZoé Roy,a.mp4,0.9,-0.1\nben,b.mp4,0.6,0.5\n",
    "probe column last": "Zoé Roy,ben,probe\n0.9,-0.1,Zoé Roy\n0.6,0.5,ben\n",
    "identities that differ in case": "probe,aB,Ab\naB,0.9,-0.1\nAb,0.6,0.5\n",
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_score_files_parse_to_same_matrix(tmp_path, variant):
    (path := tmp_path / "scores.csv").write_bytes(EQUIVALENT_FILES[variant].encode())
    matrix = read_scores(path)
    assert (matrix.scores.tolist(), matrix.true_indices) == ([[0.9, -0.1], [0.6, 0.5]], [0, 1])


def test_identify_reads_spreadsheet_export(tmp_path):
    (path := tmp_path / "scores.csv").write_text("sep=,\nScores\n" + HEADER.upper() + ROWS, "utf-8")
    run_cli("identify", "--scores", f"mine={path}", "-o", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "cmc.json").read_text()) == {"mine": [0.5, 1]}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("probe,Ben,BEN\nben,1,2", "line 2: 'ben' matches both 'Ben' and 'BEN'"),
        (f"probe,Zoé,{DECOMPOSED_NAME}\nZoé,1,2", "matches both"),
        ("Title\nprobe,1,2\n3,1,2\n2,4,5", "line 3: '3' is not an identity on line 2"),
        ("Title\n" + HEADER + "ben,n/a,0.5\nben,0.1,0.2", "line 3: the score for 'Zoé Roy' is 'n/a'"),
        (HEADER + "ben,0,6,0,5\nben,0.1,0.2", "line 2 has 5 cells"),
        ("ben,0.1,0.2\n" + HEADER + ROWS, "line 1 has scores above the header"),
        ("probe,1,2\n1,3,1\n3,4,5\n1,6,7", "line 3: '3' is not an identity on line 1"),
        ("probe,a,b,c\na,1,2,NaN\nb,3,4,NaN", "line 2: the score for 'c' is 'NaN'"),
        (HEADER, "no rows of scores"),
        ("", "is empty"),
    ],
)
def test_invalid_score_file_is_rejected_with_cause(tmp_path, text, expected_message):
    (path := tmp_path / "scores.csv").write_text(text, "utf-8")
    assert expected_message in get_cli_error("identify", "--scores", path, "-o", tmp_path / "out")


def test_probe_directories_match_gallery_regardless_of_case_and_unicode_normalization(tmp_path):
    for name in ("gallery/ben", "gallery/Zoé", "probes/BEN", f"probes/{DECOMPOSED_NAME}"):
        write_frames(tmp_path / name, [load_photo_crop()])
    dataset = IdentificationDataset(tmp_path / "gallery", tmp_path / "probes")
    assert [dataset.identity_names[dataset.identity_indices[name]] for name, _ in dataset.probes] == ["ben", "Zoé"]


def test_ground_truths_and_results_match_scenes_regardless_of_unicode_normalization(tmp_path):
    for directory, name in (("data/turb", "Zoé"), ("data/gt", DECOMPOSED_NAME), ("results", DECOMPOSED_NAME)):
        for stem in (name, "roof"):
            write_frames(tmp_path / directory, [load_photo_crop()], f"{stem}.png")
    cases = find_cases(tmp_path / "data")
    assert len(cases) == 2 and find_results(tmp_path / "results", cases).keys() == {case.name for case in cases}
