"""Evaluators turn a sub-task's results into figures: the loss, accuracy, and probes of features."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import warnings
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.corpus.classes import NO_CLASS
from taskdata.errors import ConfigError, DataError, import_extra
from taskdata.evaluation.results import Results
from taskdata.registry import register_evaluator

logger = logging.getLogger(__name__)
_NUMBERS_AT_ONCE = 1 << 23
_OF_ACCURACY = dict.fromkeys(("map", "top1", "top5", "mean_per_class"), "max")


class Evaluator(ABC):
    """Turns one sub-task's results into figures, in validation and in `taskdata evaluate`.

    Args:
        cfg: Its config, which is kept as `self.cfg`.

    Example:
        >>> @taskdata.register_evaluator("exact")
        ... class Exact(taskdata.Evaluator):
        ...     needs = ("hypothesis", "reference")
        ...     directions = {"exact": "max"}
        ...
        ...     def evaluate(self, results):
        ...         right = sum(line["hypothesis"] == line["reference"] for line in results)
        ...         return {"exact": right / len(results)}
        >>> Exact(None).evaluate([{"hypothesis": "one", "reference": "one"}])
        {'exact': 1.0}
    """

    #: The keys that each sample's results must have. Features are computed only if they are here.
    needs: Sequence[str] = ()
    #: For each figure, `"max"` if higher is better and `"min"` if lower is. The main figure comes
    #: first, and `*` in a name stands for anything.
    directions: Mapping[str, str] = {}

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @property
    def fit_split(self) -> str | None:
        """A split whose results it also gets, as `results.fit`. By default `cfg.fit_split`."""
        return getattr(self.cfg, "fit_split", None)

    @abstractmethod
    def evaluate(self, results: Results) -> Mapping[str, Any]:
        """Scores one sub-task.

        Args:
            results: Its samples' results. A loop over them gives a dict for each sample.

        Returns:
            A non-empty dict of figures. Each number among them is logged, and can pick the best
            checkpoint.
        """


@register_evaluator("loss")
class LossEvaluator(Evaluator):
    """The loss and the model's stats, as means in which each sample weighs its `count`."""

    needs = ("loss",)
    directions = {"loss": "min", "accuracy": "max", "explained": "max"}  # noqa: RUF012

    def evaluate(self, results: Results) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float, loss=0.0)
        count = 0
        for result in results:
            if not (weight := result.get("count", 1)):
                continue
            count += weight
            for name, mean in {**result.get("stats", {}), "loss": result["loss"]}.items():
                if not isinstance(mean, int | float | None):
                    raise DataError(f'the "{name}" of {result["address"]} is not one number.')
                sums[name] += weight * (math.nan if mean is None else mean)
        return {name: total / count if count else math.nan for name, total in sums.items()}


@register_evaluator("perplexity")
class PerplexityEvaluator(LossEvaluator):
    """The exponential of the whole split's loss, which must be in nats for each token."""

    directions = {"perplexity": "min", **LossEvaluator.directions}  # noqa: RUF012

    def evaluate(self, results: Results) -> dict[str, float]:
        figures = super().evaluate(results)
        with np.errstate(over="ignore"):
            return {**figures, "perplexity": float(np.exp(figures["loss"]))}


@register_evaluator("accuracy")
class AccuracyEvaluator(Evaluator):
    """For `logits`, with one label for each sample or a list of them."""

    needs = ("label", "logits")
    directions = _OF_ACCURACY

    def evaluate(self, results: Results) -> dict[str, Any]:
        lines = itertools.compress(results, scored := in_a_class(results))
        if any(isinstance(line["label"], list) for line in results):
            figures = _precisions(lines, int(scored.sum()), results)
        else:
            figures = accuracies((class_of(line, results), _rank_of_label(line)) for line in lines)
        return {**figures, **unscored(scored)}


def in_a_class(results: Results) -> np.ndarray:
    """For each line. The others have no label, or one that training lacks, and get no score."""
    has_class = np.fromiter((line["label"] != NO_CLASS for line in results), bool)
    if not has_class.any():
        raise DataError(f'no sample of "{results.subtask}" is in a class. Check its labels.')
    return has_class


def unscored(has_class: np.ndarray) -> dict[str, int]:
    return {} if has_class.all() else {"in_no_class": int((~has_class).sum())}


def class_of(line: Mapping[str, Any], results: Results) -> str:
    """Splits are compared by their classes' names, which need not be numbered alike."""
    label = line["label"]
    if not isinstance(label, int | str):
        raise DataError(
            f"{line['address']} has the label {label!r:.40}. Give each sample one class, as a "
            "whole number or a name."
        )
    return _class_name(label, results)


def _class_name(label: int | str, results: Results) -> str:
    is_named = isinstance(label, int) and 0 <= label < len(results.classes)
    return results.classes[int(label)] if is_named else str(label)


def rank_among(scores: np.ndarray, column: int) -> int | None:
    """How many classes come before this one, or None if it has no score. Ties go to the first."""
    score = scores[column]
    if not np.isfinite(score):
        return None
    return int((scores[:column] >= score).sum() + (scores[column:] > score).sum())


def accuracies(ranks: Iterable[tuple[str, int | None]]) -> dict[str, Any]:
    """From each sample's class, and that class's rank among the predictions."""
    counts: Counter[str] = Counter()
    firsts: Counter[str] = Counter()
    in_top5 = 0
    for name, rank in ranks:
        counts[name] += 1
        firsts[name] += rank == 0
        in_top5 += rank is not None and rank < 5
    per_class = {name: firsts[name] / counts[name] for name in sorted(counts)}
    return {
        "top1": firsts.total() / counts.total(),
        "top5": in_top5 / counts.total(),
        "mean_per_class": statistics.fmean(per_class.values()),
        "per_class": per_class,
    }


def _rank_of_label(line: Mapping[str, Any]) -> int | None:
    return rank_among(_logits(line, [line["label"]]), line["label"])


def _logits(line: Mapping[str, Any], labels: Iterable[Any]) -> np.ndarray:
    logits = line["logits"]
    if not isinstance(logits, list) or not all(isinstance(x, int | float | None) for x in logits):
        raise DataError(f"the logits of {line['address']} are not one number for each class.")
    for label in labels:
        if not isinstance(label, int) or not 0 <= label < len(logits):
            raise DataError(
                f"{line['address']} has the label {label!r}, but there are logits for 0 to "
                f"{len(logits) - 1}. Use data with the classes that the model was trained on."
            )
    return np.array(logits, float)


def _precisions(lines: Iterable[Mapping[str, Any]], count: int, results: Results) -> dict[str, Any]:
    """For several labels: each class's average precision, if any sample is in it."""
    scores, is_in = np.empty((0, 0), np.float32), np.empty((0, 0), bool)
    for row, line in enumerate(lines):
        labels = line["label"] if isinstance(line["label"], list) else [line["label"]]
        labels = [label for label in labels if label != NO_CLASS]
        logits = _logits(line, labels)
        if not row:
            scores = np.empty((count, len(logits)), np.float32)
            is_in = np.zeros(scores.shape, bool)
        if len(logits) != scores.shape[1]:
            raise DataError(f"the logits of {line['address']} are not one number for each class.")
        scores[row], is_in[row, labels] = np.where(np.isnan(logits), -np.inf, logits), True
    if not is_in.any():
        raise DataError(f'no sample of "{results.subtask}" is in a class. Check its labels.')
    per_class = {
        _class_name(column, results): _average_precision(scores[:, column], is_in[:, column])
        for column in np.flatnonzero(is_in.any(axis=0)).tolist()
    }
    firsts = np.arange(count), scores.argmax(axis=1)
    is_right = is_in[firsts] & np.isfinite(scores[firsts])
    return {
        "map": statistics.fmean(per_class.values()),
        "top1": float(is_right[is_in.any(axis=1)].mean()),
        "per_class": dict(sorted(per_class.items())),
    }


def _average_precision(scores: np.ndarray, is_in: np.ndarray) -> float:
    """The mean, over a class's samples, of the precision among all that score at least as much."""
    own = np.sort(scores[is_in])
    found = len(scores) - np.searchsorted(np.sort(scores), own)
    return float(np.mean((len(own) - np.searchsorted(own, own)) / found))


@dataclass
class ProbeConfig(ComponentConfig):
    fit_split: str = setting("train", "The split that it is fitted on.")

    def check(self) -> None:
        if not self.fit_split:
            raise ConfigError("fit_split is empty. Name a split, such as train.")


class FeatureProbe(Evaluator):
    needs = ("label", "features")
    directions = _OF_ACCURACY

    def evaluate(self, results: Results) -> dict[str, Any]:
        fit = results.fit
        assert fit is not None
        is_fitted, scored = in_a_class(fit), in_a_class(results)
        fit_names = [class_of(line, fit) for line in itertools.compress(fit, is_fitted)]
        classes, codes = np.unique(fit_names, return_inverse=True)
        if len(classes) < 2:
            raise DataError(
                f'all of "{self.fit_split}" has the class "{classes[0]}". A probe needs two.'
            )
        fitted, queries = _finite_features(fit), _finite_features(results)
        # Picking rows copies them, so the usual case keeps the mapped files.
        fitted = fitted if is_fitted.all() else fitted[is_fitted]
        queries = queries if scored.all() else queries[scored]
        if fitted.shape[1] != queries.shape[1]:
            raise DataError(
                f'there are {queries.shape[1]} features, but "{self.fit_split}" has '
                f"{fitted.shape[1]}. Dump both splits with one model."
            )
        columns = {name: column for column, name in enumerate(classes.tolist())}
        names = [class_of(line, results) for line in itertools.compress(results, scored)]
        if unseen := sorted(set(names) - columns.keys()):
            logger.warning(
                '%s: "%s" lacks %d of the classes, such as "%s". Their samples count as wrong',
                *(results.subtask, self.fit_split, len(unseen), unseen[0]),
            )
        rows = itertools.chain.from_iterable(self.scores(fitted, codes, queries))
        figures = accuracies(
            (name, rank_among(scores, columns[name]) if name in columns else None)
            for name, scores in zip(names, rows, strict=True)
        )
        return {**figures, "fit_samples": len(fit_names), **unscored(scored)}

    @abstractmethod
    def scores(
        self, fitted: np.ndarray, codes: np.ndarray, queries: np.ndarray
    ) -> Iterator[np.ndarray]:
        """For each chunk of `queries`, a score for each class. `codes` label `fitted`."""


@dataclass
class KnnConfig(ProbeConfig):
    k: int = setting(20, "The neighbours that vote.", at_least=1)
    temperature: float = setting(0.07, "A vote weighs exp(cosine / temperature).", above=0)


@register_evaluator("knn", dataclass=KnnConfig)
class KnnEvaluator(FeatureProbe):
    """A weighted vote of the nearest samples, by cosine."""

    def scores(
        self, fitted: np.ndarray, codes: np.ndarray, queries: np.ndarray
    ) -> Iterator[np.ndarray]:
        fitted, k, classes = unit_rows(fitted), min(self.cfg.k, len(fitted)), codes.max() + 1
        for chunk in in_chunks(queries, len(fitted)):
            cosines = unit_rows(chunk) @ fitted.T
            nearest = np.argpartition(cosines, -k, axis=1)[:, -k:]
            near = np.take_along_axis(cosines, nearest, axis=1).astype(np.float64)
            weights = np.exp((near - near.max(axis=1, keepdims=True)) / self.cfg.temperature)
            votes = np.zeros((len(chunk), classes))
            np.add.at(votes, (np.arange(len(chunk))[:, None], codes[nearest]), weights)
            yield np.where(votes > 0, votes, -np.inf)  # A class with no vote is in no top 5.


@dataclass
class LinearProbeConfig(ProbeConfig):
    c: float = setting(1.0, "The inverse of the L2 penalty's strength: scikit-learn's C.", above=0)
    max_iter: int = setting(1000, "The most steps of L-BFGS.", at_least=1)


@register_evaluator("linear_probe", dataclass=LinearProbeConfig)
class LinearProbeEvaluator(FeatureProbe):
    """Logistic regression on standardised features. Needs the probe extra."""

    def __init__(self, cfg: LinearProbeConfig) -> None:
        super().__init__(cfg)
        import_extra("sklearn", "probe", "linear_probe", "scikit-learn")  # Before any work is done.

    def scores(
        self, fitted: np.ndarray, codes: np.ndarray, queries: np.ndarray
    ) -> Iterator[np.ndarray]:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        regression = LogisticRegression(C=self.cfg.c, max_iter=self.cfg.max_iter)
        probe = make_pipeline(StandardScaler(), regression)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            probe.fit(fitted.astype(np.float64), codes)
        if regression.n_iter_.max() >= self.cfg.max_iter:
            logger.warning("The probe has not converged. Raise evaluator.max_iter, or lower its c")
        for chunk in in_chunks(queries, max(queries.shape[1], len(regression.classes_))):
            scores = probe.decision_function(chunk.astype(np.float64))
            yield np.column_stack([-scores, scores]) if scores.ndim == 1 else scores


def _finite_features(results: Results) -> np.ndarray:
    features = results.features
    if len(faulty := np.flatnonzero(~np.isfinite(features.sum(axis=1, dtype=np.float64)))):
        line = next(itertools.islice(results, faulty[0], None))
        raise DataError(
            f"{len(faulty):,} samples have features that are not finite, such as "
            f"{line['address']}. Check those samples, or use an earlier checkpoint."
        )
    return features


def in_chunks(rows: np.ndarray, numbers_for_each: int) -> Iterator[np.ndarray]:
    step = max(_NUMBERS_AT_ONCE // numbers_for_each, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
