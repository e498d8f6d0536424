"""Wrong labels, error budgets and false alarms of drift, on finished `frozen` runs that have a test set.

    python benchmarks/in_use.py RUN...

It needs only the runs' features. 5% of the training labels are flipped at random, five times. With cleanlab installed,
its ranking is compared, from five-fold logistic regression on the same backbone's features.
"""

import argparse
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from ltood.errors import InputError
from ltood.features.bank import Bank
from ltood.features.bankfile import load_bank
from ltood.features.label_noise import judge_labels
from ltood.features.probing import fit_top
from ltood.metrics.thresholds import Scores
from ltood.run.folder import RunFolder
from ltood.serving import drift

FLIPPED, SEEDS, HALVINGS = 0.05, 5, 400
LOOKED_AT = 1.55  # rows of the ranking for each flipped label, as 40 are for 26


def accuracy(bank: Bank, labels: np.ndarray) -> float:
    top = fit_top(replace(bank.train, labels=labels), bank.num_classes, bank.provenance.probe, torch.device("cpu"))
    return 100 * float(np.mean(top.logits(top.seen(bank.test).features).argmax(1).numpy() == bank.test.labels))


def cleanlabs_ranking(bank: Bank, labels: np.ndarray) -> np.ndarray:
    from cleanlab.rank import get_label_quality_scores

    features, found = 25 * bank.train.backbone_output.numpy(), np.zeros((len(labels), bank.num_classes))
    for fitted, held in KFold(5, shuffle=True, random_state=0).split(features):
        probe = LogisticRegression(max_iter=1000).fit(features[fitted], labels[fitted])
        found[np.ix_(held, probe.classes_)] = probe.predict_proba(features[held])
    return np.argsort(get_label_quality_scores(labels, found))


def wrong_labels(bank: Bank) -> str:
    clean, rows = bank.train.labels, []
    for seed in range(SEEDS):
        rng, labels = np.random.default_rng(seed), clean.copy()
        flips = rng.choice(len(clean), round(FLIPPED * len(clean)), replace=False)
        labels[flips] = (labels[flips] + rng.integers(1, bank.num_classes, len(flips))) % bank.num_classes
        rankings = [judge_labels(bank.train.backbone_output, torch.tensor(labels)).probability.argsort().numpy()]
        rankings += [cleanlabs_ranking(bank, labels)] if find_spec("cleanlab") else []
        found = (100 * np.isin(flips, ranking[: round(LOOKED_AT * len(flips))]).mean() for ranking in rankings)
        rows.append([accuracy(bank, labels), *found])
    noisy, ours, *theirs = np.mean(rows, 0)
    peer = f", and in cleanlab's {theirs[0]:.0f}%" if theirs else ""
    return (
        f"accuracy {accuracy(bank, clean):.1f} clean and {noisy:.1f} flipped; at the top of our list {ours:.0f}%{peer}"
    )


def budget(scores: Scores, max_error: float) -> str:
    try:
        point = scores.point_within_budget(max_error, keep=95)
    except InputError:
        return f"{max_error}: refused"
    return f"{max_error}: {point['error'] or 0:.1f} wrong, {point['id_rejected']['all']:.0f} rejected"


def false_alarms(scores: Scores, threshold: float) -> float:
    rng, names, alarms = np.random.default_rng(0), list(map(str, scores.counts)), []
    for _ in range(HALVINGS):
        halves = np.array_split(rng.permutation(len(scores.test)), 2)
        batch, reference = (drift.Answers("", scores.test[r], scores.answered.test_predicted[r]) for r in halves)
        alarms.append(drift.compare(batch, reference, threshold, names)["changed"])
    return 100 * float(np.mean(alarms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=RunFolder)
    for run in parser.parse_args().runs:
        scores = run.scores[run.results["default_detector"]]
        print(f"{run}\n  Labels: {wrong_labels(load_bank(run.bank_file))}")
        print("  Budgets, on the test set:", "; ".join(budget(scores, most) for most in (1, 2, 5, 10, 20)))
        print(f"  False alarms on halves of the test set: {false_alarms(scores, scores.p_values.threshold(95)):.1f}%")


if __name__ == "__main__":
    main()
