"""Accuracy, AUROC and rejections of `frozen` or `adapt` on sets of one's own images, beside a plain linear probe.

    python benchmarks/domains.py DOMAIN... --output runs/domains [--configs frozen adapt] [options of train]

A DOMAIN is a folder with train/, test/ and unknown/ (or ood/), or a data config. Only `train` makes the model, the
detector and the threshold. The probe is scikit-learn's logistic regression on the same backbone's last layer, with
`msp`. Finished runs are used again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from tabulate import tabulate

import ltood
from ltood.features.bankfile import load_bank
from ltood.features.embedded import Embedded
from ltood.run.folder import RunFolder

COLUMNS = ("Domain", "Config", "Accuracy", "AUROC", "Rejected", "Few-shot rejected", "Unknown caught")


def data_options(domain: Path) -> list[str]:
    if domain.is_file():
        return ["--config", str(domain), "--data.val=null", "--data.ood_val=null"]
    unknown = next(folder for name in ("unknown", "ood") if (folder := domain / name).is_dir())
    return [f"--data.train={domain / 'train'}", f"--data.test={domain / 'test'}", f"--data.ood.unknown={unknown}"]


def trained(domain: Path, config: str, output: Path, options: list[str]) -> RunFolder:
    run = RunFolder(output / f"{domain.stem}-{config}")
    if not run.is_finished:
        arguments = ["--config", config, *data_options(domain), *options, "--wandb.mode=disabled", f"--output={run}"]
        subprocess.run([sys.executable, "-m", "ltood", "train", *arguments], check=True, stdout=sys.stderr)
    return run


def figures(run: RunFolder) -> list[float]:
    record = run.results["detectors"][run.results["default_detector"]]
    rejected, caught = record["threshold"]["id_rejected"], record["threshold"]["ood_recall"]["mean"]
    return [run.results["accuracy"]["all"], record["mean"]["auroc"], rejected["all"], rejected["few"], caught]


def plain_probe(run: RunFolder) -> list[float]:
    """Return the accuracy and AUROC of a linear probe. The first half of `unwhitened` is a transformer's last layer."""
    bank = load_bank(run.bank_file)

    def features(embedded: Embedded) -> np.ndarray:
        return 25 * normalize(np.hsplit(embedded.backbone_output.numpy().astype(float), 2)[0])

    probe = LogisticRegression(max_iter=1000).fit(features(bank.train), bank.train.labels)
    known, *unknown = (-probe.predict_proba(features(one)).max(1) for one in (bank.test, *bank.ood.values()))
    auroc = np.mean([ltood.ood_metrics(known, scores)["auroc"] for scores in unknown])
    return [100 * probe.score(features(bank.test), bank.test.labels), float(auroc)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("domains", nargs="+", type=Path)
    parser.add_argument("--configs", nargs="+", choices=["frozen", "adapt"], default=["frozen", "adapt"])
    parser.add_argument("--output", type=Path, required=True)
    options, for_train = parser.parse_known_args()
    rows = []
    for domain in options.domains:
        for config in options.configs:
            run = trained(domain, config, options.output, for_train)
            rows += [[domain.stem, "plain probe", *plain_probe(run)]] if config == "frozen" else []
            rows.append([domain.stem, config, *figures(run)])
    for config in dict.fromkeys(row[1] for row in rows.copy()):
        rows.append(["mean", config, *np.mean([row[2:] for row in rows if row[1] == config], 0)])
    print(tabulate([row + [None] * (len(COLUMNS) - len(row)) for row in rows], COLUMNS, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
