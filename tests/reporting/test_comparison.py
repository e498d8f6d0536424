"""Which runs are seeds, which are one run, and what each is called."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltood.reporting.grouping import naming
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.grouping.runs import find_folders
from ltood.reporting.tables import flat, ranking
from ltood.run.folder import RunFolder
from tests.reporting.folders import as_text, made, stored

UNKNOWN_COST = {"train_seconds": None, "devices": None, "device_name": None}


def seeds_by_name(*folders):
    [comparison] = compare(folders)
    return {group.name: len(group.models) for group in comparison.groups}


def main_table(*folders):
    [comparison] = compare(folders)
    return ranking.study_table([comparison])


def test_seeds_share_a_row_and_other_data_or_hardware_do_not(tmp_path):
    first, second = compare(
        [
            made(tmp_path / "a", seed=0, auroc=10),
            made(tmp_path / "b", seed=1, auroc=100),
            RunFolder(tmp_path / "a/../b"),
            made(tmp_path / "c", method="oe", auroc=100),
            made(tmp_path / "d", cost={"device_name": "GPU B", "train_seconds": 3.6}, auroc=100),
            made(tmp_path / "e", data={"id": "other"}),
        ]
    )
    table = ranking.study_table([first])
    assert [(row["Model"], row["Seeds"], row["LES"]) for row in as_text(table)] == [
        ("pc_erm (on 1 × GPU A)", "2", "3.50 ± 0.71"),
        ("oe", "1", "4.00"),
        ("pc_erm (on 1 × GPU B)", "1", "5.00"),
    ]
    assert [row[-2].best for row in table.rows] == [False, True, False]
    assert len(first.by_hardware()) == 2 and len(second.groups) == 1


def test_a_run_that_stopped_early_is_no_seed(tmp_path):
    stopped = {"steps": 9, "planned_steps": 80}
    assert seeds_by_name(
        made(tmp_path / "a", seed=0),
        made(tmp_path / "b", seed=1, progress=stopped),
        made(tmp_path / "c", seed=2, progress=stopped),
        made(tmp_path / "d", seed=3, progress={"steps": 40, "planned_steps": None}),
    ) == {
        "pc_erm": 1,
        "pc_erm (stopped early at step 9 of 80, b)": 1,
        "pc_erm (stopped early at step 9 of 80, c)": 1,
        "pc_erm (stopped early at step 40)": 1,
    }


def test_two_weights_under_one_seed_are_not_seeds_but_downloads_of_one_name_are(tmp_path):
    assert seeds_by_name(made(tmp_path / "a"), made(tmp_path / "b")) == {"pc_erm (a)": 1, "pc_erm (b)": 1}
    assert seeds_by_name(*(made(tmp_path / name, seed=None, progress=None) for name in "cd")) == {"pc_erm": 2}


def test_without_recorded_progress_the_history_shows_an_early_checkpoint(tmp_path):
    def old(name, seed, epochs):
        return made(tmp_path / name, seed=seed, progress=None, history=[{"epoch": epochs}])

    found = seeds_by_name(old("early", 0, 1), old("a", 0, 8), old("b", 1, 8))
    assert found == {"pc_erm (to epoch 1)": 1, "pc_erm (to epoch 8)": 2}


def test_rows_and_runs_are_named_by_what_tells_them_apart(tmp_path):
    folders = [made(tmp_path / f"tau{tau}/seed0", settings={"model.tau": tau}) for tau in (0.5, 1.0)]
    [comparison] = compare(folders)
    assert {(record["model"], record["run"]) for record in flat.records(comparison)} == {
        ("pc_erm (tau 0.5)", "tau0.5/seed0"),
        ("pc_erm (tau 1)", "tau1.0/seed0"),
    }
    assert len(seeds_by_name(*folders, made(tmp_path / "namesake", method="pc_erm (tau 1)"))) == 3


@given(st.lists(st.dictionaries(st.sampled_from(["a.x", "b.x", "y", "z", "w"]), st.integers(0, 2)), min_size=1))
def test_names_are_equal_only_for_equal_settings(settings):
    names = naming.with_differences([("m",)] * len(settings), settings)
    assert len(set(names)) == len({tuple(sorted(one.items())) for one in settings})


def test_evaluations_of_the_same_weights_merge_and_share_a_cost(tmp_path):
    table = main_table(
        made(tmp_path / "b", model_id="w", detectors={"knn": {}, "hpm": {}}, cost=UNKNOWN_COST, auroc=100),
        made(tmp_path / "a", model_id="w", detectors={"msp": {}}, auroc=10, method="mine"),
    )
    [row] = as_text(table)
    assert {"knn", "hpm", "msp"} <= row.keys() and (row["Seeds"], row["Seconds"], row["LES"]) == ("1", "36.0", "4.00")
    assert table.cautions == ["b and a hold the same weights, and count as one run. a calls the method mine."]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({}, ["hpm"]),
        ({"given": {"relative_ridge": 1.0}}, ["hpm"]),
        ({"given": {"ridge": 1e-4}}, ["hpm", "hpm (ridge 0.0001)"]),
        ({"tuned": True}, ["hpm", "hpm (tuned)"]),
        ({"keep": 90}, ["hpm", "hpm (keep 90)"]),
        ({"mean": {"auroc": 1, "fpr95": 1}}, ["hpm", "hpm (in b)"]),
    ],
)
def test_one_label_with_other_settings_or_figures_stays_twice(other, names, tmp_path):
    [comparison] = compare(
        [made(tmp_path / "a", model_id="w"), made(tmp_path / "b", model_id="w", detectors={"hpm": other})]
    )
    assert comparison.groups[0].detectors == names


def test_seeds_average_a_detector_only_if_its_given_settings_agree(tmp_path):
    [row] = as_text(
        main_table(
            made(tmp_path / "a", seed=0, auroc=70, detectors={"hpm": {"params": {"ridge": 0.1}}}),
            made(tmp_path / "b", seed=1, auroc=80, detectors={"hpm": {"params": {"ridge": 0.2}, "keep": 90}}),
            made(tmp_path / "c", seed=2, auroc=10, detectors={"hpm": {"given": {"ridge": 5}}}),
        )
    )
    assert row["hpm"].startswith("75.00 ± 7.07 / ") and row["hpm"].endswith("(2 of 3 seeds)")
    assert row["hpm (ridge 5)"].startswith("10.00 / ") and row["hpm (ridge 5)"].endswith("(1 of 3 seeds)")


def test_format_1_joins_a_newer_run_on_the_same_images(tmp_path):
    old_id = stored().results["data"]["id"]
    assert len(compare([stored(), made(tmp_path / "a")])) == 2
    extended = made(tmp_path / "extended", method="erm", data={"id": old_id, "format1_id": old_id})
    [comparison] = compare([stored(), made(tmp_path / "b", data={"format1_id": old_id}), extended])
    assert comparison.data["id"] == "new" and len(comparison.groups) == 3


def test_format_1_banks_with_another_head_stay_apart(tmp_path):
    def bank(name, accuracy):
        accuracies = {"all": accuracy, "many": None, "medium": None, "few": None}
        return made(
            tmp_path / name, format=1, model_id="w", data={"identified_by": "labels and sizes"}, accuracy=accuracies
        )

    assert [row["Accuracy"] for row in as_text(main_table(bank("a", 40), bank("b", 90)))] == ["40.00", "90.00"]


def test_a_folder_that_is_passed_over_is_named(tmp_path, capsys):
    made(tmp_path / "done")
    made(tmp_path / "older/deeper")
    shutil.copytree(tmp_path / "done", tmp_path / "unfinished", ignore=shutil.ignore_patterns("results.json"))
    RunFolder(tmp_path / "unfinished").write_config({})
    assert [folder.path.name for folder in find_folders([tmp_path])] == ["done"]
    notes = capsys.readouterr().err
    assert f"inside {tmp_path / 'older'}" in notes and f"Left out {tmp_path / 'unfinished'}" in notes


def test_edited_plug_in_code_is_another_method_or_detector(tmp_path):
    codes = [letter * 24 for letter in "ab"]
    edited = [
        made(tmp_path / code, seed=seed, settings={"plugin.code": code}, recipe="r") for seed, code in enumerate(codes)
    ]
    assert seeds_by_name(*edited) == {"pc_erm (code aaaaaaaa)": 1, "pc_erm (code bbbbbbbb)": 1}
    seeds = [made(tmp_path / str(seed), seed=seed, detectors={"my": {"code": code}}) for seed, code in enumerate(codes)]
    [row] = as_text(main_table(*seeds))
    assert all(row[f"my (code {code[:8]})"].endswith("(1 of 2 seeds)") for code in codes)


def test_a_crashed_detector_is_said_first_and_takes_the_les_away_until_it_is_made_up_for(tmp_path):
    crashed = made(tmp_path / "a", model_id="w", detectors={"msp": {}}, failed={"hpm": "MemoryError"})
    table = main_table(crashed, made(tmp_path / "b", method="oe", failed={"knn": "KeyError"}, auroc=100))
    assert table.verdicts[0] == "pc_erm: The detector hpm failed, and has no figures: MemoryError."
    assert [(row["hpm"][:6], row["LES"]) for row in as_text(table)] == [("failed", "–"), ("100.00", "4.00")]
    assert as_text(main_table(crashed, made(tmp_path / "c", model_id="w", auroc=100)))[0]["LES"] == "4.00"
