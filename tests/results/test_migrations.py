"""Results that earlier releases saved."""

import json

import pytest

import nbpkg
from nbpkg.results import store
from tests.results.test_store import FILES, SAMPLES


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_result_has_todays_tables_and_meta_keys(path):
    old, new = nbpkg.load(path), nbpkg.load(SAMPLES / f"v{store.VERSION}" / path.name)
    assert old._tables.keys() == new._tables.keys()
    assert old.meta.keys() >= new.meta.keys() - ({"model"} if path.stem == "sweep" else set())


def test_an_old_profile_claims_nothing_that_it_did_not_measure():
    old, new = (nbpkg.load(SAMPLES / version / "profile.json") for version in ("v1", "v2"))
    assert old.table.dtypes[-3:].equals(new.table.dtypes[-3:]) and old.totals.training_peak_bytes.isna().all()
    for ask in (old.peak_tensors, lambda: old.mfu(1), lambda: old.largest_batch(1)):
        with pytest.raises(nbpkg.Error, match="Profile the model"):
            ask()


def test_the_journal_of_an_old_sweep_gets_its_codes_from_its_messages(tmp_path):
    saved = json.loads((SAMPLES / "v3" / "sweep.json").read_text())
    row = {column["name"]: column["values"][0] for column in saved["tables"]["table"]}
    row |= {"status": "inconclusive", "message": "The reference fails: ZeroDivisionError"}
    heading = {"format": "nbpkg-unfinished-sweep", "meta": saved["meta"]}
    (tmp_path / "a.json").write_text(f"{json.dumps(heading)}\n{json.dumps([0, row])}\n")
    codes = {finding.code for finding in nbpkg.load(tmp_path / "a.json").verdict.findings}
    assert codes >= {"reference_failed", "interrupted"}


def test_a_precision_check_of_the_first_release_claims_no_more_than_it_checked(tmp_path):
    old = nbpkg.load(SAMPLES / "v1" / "precision.json")
    for result in (old, nbpkg.load(old.save(tmp_path / "a.json"))):
        codes = [finding.code for finding in result.verdict.findings]
        assert codes.count("earlier_release") == 1 and "scope" not in codes
