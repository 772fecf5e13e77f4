"""Repeat Lienhart and Maydt's two experiments: extended against basic features, and Figure 7 during training.

Each seed trains three cascades on the same positives and backgrounds. Models and results are saved as they
finish and the same command resumes from them, so delete the output directory after changing the code.
"""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import numpy as np
from tables import print_header, print_row
lazy from matplotlib.figure import Figure

from haarcli import Detector, HaarError, load_model, train
from haarcli.datasets import LabelledImage, read_labels
from haarcli.evaluation import Curve, Rule, match
from haarcli.filesystem import write_atomically
from haarcli.model import TreeCascade, join_stages, split_stages
from haarcli.parallel import parallel_map, resolve_thread_count

COMMON_OPTIONS: dict[str, Any] = {
    "size": (24, 24),
    "boost": "discrete",
    "hit_rate": 0.998,
    "false_alarm": 0.5,
    "num_pos": 5000,
    "num_neg": 3000,
}
MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "basic": {"features": "basic", "stages": 12, "postopt": False},
    "extended": {"features": "extended", "stages": 12, "postopt": False},
    "figure-7": {"features": "extended", "stages": 9, "postopt": True, "refit": False},
}
# The model, its baseline, the stage count at which they are compared, and the paper's reduction in percent.
COMPARISONS = [("extended", "basic", 12, 10), ("figure-7", "extended", 9, 12.5)]
RANKINGS = {
    "neighbors": "Boxes, by their windows",
    "scores": "Boxes, by score",
    "windows": "Windows, by score",
}
HIT_RATES = np.arange(70, 91) / 100  # at which false positives are compared; both ends of a curve are noisy

type Result = dict[
    str, Any
]  # a curve for each of RANKINGS, "stumps" by stage, and "all" false-positive windows
type Results = dict[tuple[str, int], list[Result]]  # by model name and stage count, then by seed


def match_windows(windows: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return a (windows, faces) mask of the pairs that satisfy the centre rule."""
    columns = np.pad(windows, ((0, 0), (0, 1))).T[..., None]
    return Rule("centre").compute_distances(columns, faces) <= 1


class ExperimentRunner:
    """Trains and evaluates models, and caches both in `output_directory`."""

    def __init__(self, data_directory: Path, output_directory: Path, threads: int) -> None:
        self._data_directory, self._output_directory, self._threads = (
            data_directory,
            output_directory,
            threads,
        )

    @cached_property
    def _test_images(self) -> list[LabelledImage]:
        images = read_labels(self._data_directory / "cmu-upright" / "truth.csv")
        return [replace(image, pixels=image.load()) for image in images]

    def evaluate_model(self, name: str, stage_count: int, seed: int) -> Result:
        """Evaluate the first `stage_count` stages of a model."""
        path = self._output_directory / f"seed{seed}" / f"{name}-{stage_count}-result.json"
        if not path.exists():
            cascade = join_stages(split_stages(self._train_cascade(name, seed))[:stage_count])
            result = self._evaluate_boxes(cascade) | self._evaluate_windows(cascade)
            write_atomically(path, json.dumps(result).encode())
        return json.loads(path.read_text())

    def _train_cascade(self, name: str, seed: int) -> TreeCascade:
        path = self._output_directory / f"seed{seed}" / f"{name}.xml"
        if not path.exists():
            pos, neg = self._data_directory / "faces-train" / "info.dat", self._data_directory / "backgrounds"
            train(pos, neg, path, seed=seed, threads=self._threads, **COMMON_OPTIONS, **MODEL_OPTIONS[name])
        return load_model(path).view.cascade

    def _evaluate_boxes(self, cascade: TreeCascade) -> Result:
        """Compute the curves of grouped boxes, ranked by neighbour count and by score."""
        detector = Detector(cascade, min_neighbors=1, threads=1)
        outputs = parallel_map(lambda image: detector.detect(image.pixels), self._test_images, self._threads)
        result: Result = {"stumps": np.diff(cascade.stage_starts).tolist()}
        for ranking in ("neighbors", "scores"):
            curve = Curve.of(
                match(image.boxes, replace(detections, scores=getattr(detections, ranking).astype(float)))
                for image, detections in zip(self._test_images, outputs, strict=True)
            )
            result[ranking] = {"recall": curve.recall.round(5).tolist(), "false": curve.false.tolist()}
        return result

    def _evaluate_windows(self, cascade: TreeCascade) -> Result:
        """Compute the curve before grouping: faces with a matching window, against unmatched windows."""
        detector = Detector(cascade, min_neighbors=0, threads=1)
        face_scores, false_scores = [], []
        for image in self._test_images:
            windows = detector.detect(image.pixels)
            is_match = match_windows(windows.boxes, image.boxes)
            face_scores += np.where(is_match, windows.scores[:, None], -1).max(axis=0, initial=-1).tolist()
            false_scores += windows.scores[~is_match.any(axis=1)].tolist()
        thresholds = sorted((score for score in face_scores if score >= 0), reverse=True)
        recalls = np.arange(1, len(thresholds) + 1) / len(face_scores)
        false_counts = len(false_scores) - np.sort(false_scores).searchsorted(thresholds)
        return {
            "windows": {"recall": recalls.tolist(), "false": false_counts.tolist()},
            "all": len(false_scores),
        }


def interpolate_log_false_counts(curve: dict[str, list[float]]) -> np.ndarray:
    """Return log(1 + false positives) at each of `HIT_RATES`, or NaN above the curve's maximum recall."""
    return np.interp(HIT_RATES, curve["recall"], np.log1p(curve["false"]), right=np.nan)


def format_reduction(results: list[Result], baselines: list[Result], ranking: str) -> str:
    """Format the false-positive reduction: its geometric mean over hit rates and seeds, and 95% interval."""
    log_ratios = np.array(
        [
            np.nanmean(
                interpolate_log_false_counts(result[ranking])
                - interpolate_log_false_counts(baseline[ranking])
            )
            for result, baseline in zip(results, baselines, strict=True)
        ]
    )
    degrees_of_freedom = len(log_ratios) - 1
    # The Cornish-Fisher expansion of the 0.975 quantile of Student's t.
    quantile = np.polyval([2.556, 2.823, 2.373, 1.96], 1 / degrees_of_freedom)
    half_width = quantile * log_ratios.std(ddof=1) / len(log_ratios) ** 0.5
    mean, upper, lower = 100 * (1 - np.exp(log_ratios.mean() + np.array([0, -half_width, half_width])))
    return f"{mean:.1f}% ({lower:.1f} to {upper:.1f})"


def plot_curves(results: Results, path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    for axes, (model, baseline, stage_count, _) in zip(
        figure.subplots(1, 2, sharey=True), COMPARISONS, strict=True
    ):
        for colour, name in enumerate((baseline, model)):
            for seed, result in enumerate(results[name, stage_count]):
                curve, label = result["neighbors"], None if seed else name
                axes.plot(
                    curve["false"], 100 * np.array(curve["recall"]), f"C{colour}", linewidth=0.6, label=label
                )
        axes.set(
            xscale="log", xlim=(20, None), ylim=(60, 95), xlabel="False boxes", title=f"{stage_count} stages"
        )
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.supylabel("Hit rate (%)")
    figure.savefig(path, dpi=80)


def print_tables(results: Results) -> None:
    print_header(["Change", "The paper", *RANKINGS.values()])
    for model, baseline, stage_count, published in COMPARISONS:
        pair = results[model, stage_count], results[baseline, stage_count]
        cells = (format_reduction(*pair, ranking) for ranking in RANKINGS)
        print_row(f"{model} against {baseline}, {stage_count} stages", f"{published}%", *cells)
    print_header(["Model", "Stages", "Stumps", "In the first stage", "False windows", "Faces with a window"])
    for (name, stage_count), runs in results.items():
        rows = [
            (sum(run["stumps"]), run["stumps"][0], run["all"], run["windows"]["recall"][-1]) for run in runs
        ]
        stump_count, first_stage_count, false_count, recall = np.mean(rows, axis=0)
        print_row(
            name, stage_count, f"{stump_count:.0f}", first_stage_count, f"{false_count:,.0f}", f"{recall:.1%}"
        )


@click.command(help=__doc__)
@click.option("--data", envvar="HAAR_DATA", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", type=click.IntRange(2), default=20, show_default=True)
@click.option("--threads", type=click.IntRange(1))
@click.option("-o", "--output", type=click.Path(path_type=Path), default="build/lienhart", show_default=True)
def main(data: Path, seeds: int, threads: int | None, output: Path) -> None:
    runner = ExperimentRunner(data, output, resolve_thread_count(threads))
    results: Results = {
        (name, stage_count): []
        for model, baseline, stage_count, _ in COMPARISONS
        for name in (baseline, model)
    }
    try:
        for seed in range(seeds):
            for (name, stage_count), runs in results.items():
                click.echo(f"seed {seed}: {name}, {stage_count} stages", err=True)
                runs.append(runner.evaluate_model(name, stage_count, seed))
    except HaarError as error:
        raise click.ClickException(str(error)) from error
    print_tables(results)
    plot_curves(results, output / "roc.png")


if __name__ == "__main__":
    main()
