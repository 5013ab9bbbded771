"""What class weights do where most classes are rare, with each export's macro F1 computed again by scikit-learn.

pip install scikit-learn
python benchmarks/class_weights.py TRAIN.csv TEST.csv FOLDER
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pandas
from sklearn.metrics import f1_score
from transformers import pipeline

import sweeper

WHOLE_EVERY = 7  # one class in so many keeps all its rows
KEPT_SHARE = 0.05  # of each other class


def with_rare_classes(rows: pandas.DataFrame) -> pandas.DataFrame:
    parts = []
    for number, (_, of_class) in enumerate(rows.groupby("category")):
        share = KEPT_SHARE if number % WHOLE_EVERY else 1.0
        parts.append(of_class.sample(frac=share, random_state=0))
    return pandas.concat(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="with the columns text and category")
    parser.add_argument("test", type=Path)
    parser.add_argument("folder", type=Path, help="for the study and its exports")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(exist_ok=True)
    with_rare_classes(pandas.read_csv(options.train)).to_csv(folder / "train.csv", index=False)
    spec = {
        "study": "banking77",
        "output_dir": str(folder / "sweeps"),
        "model": {"name": "distilbert/distilbert-base-uncased", "dtype": "fp32"},
        "data": {"train": "train.csv", "eval": str(options.test.absolute()), "test": None},
        "train": {"objective": "classification", "method": "full", "learning_rate": 1e-4, "epochs": 2},
        "search": {"class_weights": ["none", "balanced"]},
        "sweep": {"pruner": "none", "evaluate_at": [1.0]},
        "wandb": {"mode": "disabled"},
    }
    (folder / "sweep.yaml").write_text(json.dumps(spec))
    study = sweeper.run(folder / "sweep.yaml")

    test = pandas.read_csv(options.test)
    for trial in study.trials():
        export = folder / f"trial-{trial.number}"
        command = [sys.executable, "-m", "sweeper", "export", "sweep.yaml", str(export), "--trial", str(trial.number)]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        answers = pipeline("text-classification", str(export))(list(test["text"]), batch_size=16, truncation=True)
        predictions = [answer["label"] for answer in answers]
        print(
            f"{trial.params['class_weights']}: macro F1 {trial.metrics['macro_f1']:.6f}, "
            f"by scikit-learn {f1_score(test['category'], predictions, average='macro'):.6f}; "
            f"accuracy {trial.metrics['accuracy']:.4f}; eval loss {trial.eval_loss:.4f}; "
            f"never predicted {len(set(test['category']) - set(predictions))}"
        )


if __name__ == "__main__":
    main()
