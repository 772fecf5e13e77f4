"""The user's training options, validated. The commands read the ranges, so heavy imports are lazy."""

from dataclasses import dataclass

from haarcli.errors import HaarError
from haarcli.ranges import Range
lazy from haarcli.model.ferns import MAX_FERN_DEPTH

WINDOW_SIDE_RANGE = Range(6, 256, is_integer=True)  # pixels
OPTION_RANGES = {
    "stages": Range(1, 200, is_integer=True),
    "depth": Range(1, 6, is_integer=True),
    "hit_rate": Range(0.5, 1),
    "false_alarm": Range(0.001, 0.999),
    "max_trees": Range(1, 2000, is_integer=True),
    "num_pos": Range(1, 10**7, is_integer=True),
    "num_neg": Range(1, 10**7, is_integer=True),
    "max_turn": Range(0, 180),
    "rounds": Range(1, 50, is_integer=True),
    "seed": Range(0, 2**63, is_integer=True),
}
OPTION_CHOICES = {
    "features": ("planes", "basic", "upright", "extended", "lbp"),
    "boost": ("gentle", "discrete", "real"),
}
TREE_ONLY_OPTIONS = ("boost", "false_alarm", "max_trees")
REFINEMENT_ONLY_OPTIONS = ("rounds", "any_angle")


@dataclass(frozen=True)
class TrainingOptions:
    """The keyword arguments of `haarcli.train`. None selects the value from the data or the model type."""

    size: tuple[int, int] | None = None
    stages: int | None = None
    features: str | None = None
    boost: str | None = None
    depth: int | None = None
    hit_rate: float | None = None
    false_alarm: float | None = None
    max_trees: int | None = None
    num_pos: int | None = None
    num_neg: int | None = None
    augment: bool = True
    mirror: bool | None = None
    max_turn: float | None = None
    soft: bool = False
    postopt: bool | None = None
    refit: bool = True
    refine: bool = True
    rounds: int | None = None
    any_angle: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, allowed in OPTION_RANGES.items():
            if getattr(self, name) is not None:
                allowed.check_value(name, getattr(self, name))
        for name, choices in OPTION_CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise HaarError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if not self.refit and (not self.postopt or self.features == "lbp"):
            raise HaarError("--no-refit requires --postopt and Haar features")
        if self.size is not None:
            sides = tuple(self.size) if isinstance(self.size, tuple | list) else ()
            if len(sides) != 2 or not all(map(WINDOW_SIDE_RANGE.contains_value, sides)):
                minimum, maximum, _ = WINDOW_SIDE_RANGE
                raise HaarError(f"size must be two sides from {minimum} to {maximum}, not {self.size!r}")
            object.__setattr__(self, "size", tuple(map(int, sides)))
        if self.features == "planes" and (option := self.find_tree_only_option()):
            raise HaarError(f"{option} is incompatible with ferns; omit it, or use --features extended")

    @property
    def uses_ferns(self) -> bool:
        """Ferns are the default for a soft cascade, unless an option applies only to trees."""
        return self.features == "planes" or (self.features is None and not self.find_tree_only_option())

    def find_refinement_obstacle(self, *, has_crops: bool) -> str | None:
        """Return why a fern model gets no refinement stage, or None if it gets one."""
        if not self.refine:
            return "--no-refine is given"
        return "the positives include crops, and refinement needs labelled images" if has_crops else None

    def check_refinement_options(self, *, has_crops: bool) -> None:
        """Raise `HaarError` if an option of the refinement stage is given for a model without one."""
        obstacle = self.find_refinement_obstacle(has_crops=has_crops) if self.uses_ferns else "it has trees"
        if obstacle and (option := self._find_given_option(REFINEMENT_ONLY_OPTIONS)):
            raise HaarError(f"{option} requires a refinement stage. The model has none, because {obstacle}")

    def find_tree_only_option(self) -> str | None:
        if not self.soft:
            return "a hard cascade, which OpenCV's format requires,"
        if not self.refit:
            return "--no-refit"
        if (self.depth or 0) > MAX_FERN_DEPTH:
            return f"a depth above {MAX_FERN_DEPTH}"
        return self._find_given_option(TREE_ONLY_OPTIONS)

    def _find_given_option(self, names: tuple[str, ...]) -> str | None:
        """Return the command-line form of the first of `names` that is set."""
        given = (name for name in names if getattr(self, name))
        return next((f"--{name.replace('_', '-')}" for name in given), None)
