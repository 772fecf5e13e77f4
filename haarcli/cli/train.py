"""`haar train`."""

from typing import Any

import click

from haarcli.cli import options, process
from haarcli.cli.options import get_training_option_type
lazy from haarcli.training import train


@click.command("train")
@options.positives
@options.negatives
@click.option(
    "--neg-turned",
    multiple=True,
    metavar="N",
    help="Backgrounds that contain upright objects; used only rotated by 90, 180 or 270 degrees.",
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="MODEL",
    help=".json is the most accurate, and stores every class; .xml runs in OpenCV too.",
)
@click.option(
    "--label", multiple=True, metavar="CLASS", help="A class to train. Repeatable for ferns.  [default: all]"
)
@click.option(
    "--partial", is_flag=True, help="Only some of the objects have boxes, so the rest of an image is unknown."
)
@click.option(
    "--features",
    type=get_training_option_type("features"),
    help="planes trains ferns on channel features. The others train trees: on Viola and Jones's Haar "
    "features (basic), Lienhart and Maydt's (extended), those without 45 degrees (upright), or local binary "
    "patterns (lbp).  "
    "[default: planes for .json, otherwise extended]",
)
@click.option(
    "--size",
    type=options.SizeType(),
    metavar="WxH",
    help="The window: the patch that is classified, in pixels.  [default: from the boxes]",
)
@click.option(
    "--stages",
    type=get_training_option_type("stages"),
    metavar="N",
    help="The stage count.  [default: 4 to 10 for ferns; early stopping on validation data for trees]",
)
@click.option(
    "--depth",
    type=get_training_option_type("depth"),
    metavar="N",
    help="The depth of each fern or tree; 6 is for trees only.  [default: 5 for ferns, 1 for trees]",
)
@click.option(
    "--hit-rate",
    type=get_training_option_type("hit_rate"),
    metavar="H",
    help="The fraction of positives that a stage keeps.  [default: 0.99 for ferns, about 0.998 for trees]",
)
@click.option(
    "--num-pos",
    type=get_training_option_type("num_pos"),
    metavar="N",
    help="Positive windows per stage.  [default: a few thousand]",
)
@click.option(
    "--num-neg",
    type=get_training_option_type("num_neg"),
    metavar="N",
    help="Negative windows per stage.  [default: a few thousand]",
)
@click.option(
    "--augment/--no-augment",
    default=True,
    help="Apply random rotation, stretching, occlusion and photometric jitter to positives.  [default: on]",
)
@options.mirror
@click.option(
    "--max-turn",
    type=get_training_option_type("max_turn"),
    metavar="DEGREES",
    help="The maximum rotation of augmented positives.  [default: 15 for ferns, 6 for trees]",
)
@click.option(
    "--boost",
    type=get_training_option_type("boost"),
    help="Trees only: the AdaBoost variant.  [default: gentle]",
)
@click.option(
    "--false-alarm",
    type=get_training_option_type("false_alarm"),
    metavar="F",
    help="Trees only: the fraction of negatives that a stage keeps.  [default: 0.5]",
)
@click.option(
    "--max-trees",
    type=get_training_option_type("max_trees"),
    metavar="N",
    help="Trees only: the maximum number of trees per stage.  [default: 200]",
)
@click.option(
    "--soft/--hard",
    default=None,
    help="A soft cascade accumulates its score across stages, and a hard one restarts it. Only trees can be "
    "hard.  [default: soft for .json]",
)
@click.option(
    "--postopt/--no-postopt",
    default=None,
    help="Post-optimise the model during training.  [default: where it improves accuracy]",
)
@click.option(
    "--refit/--no-refit",
    default=True,
    help="With --postopt, refit the leaf values too. --no-refit, for trees only, runs Lienhart and Maydt's "
    "procedure alone.  [default: on]",
)
@click.option(
    "--refine/--no-refine",
    default=True,
    help="Ferns on labelled images: add a refinement stage, which all classes share.  [default: on]",
)
@click.option(
    "--rounds",
    type=get_training_option_type("rounds"),
    metavar="N",
    help="Rounds of the refinement stage. Each mines new samples and adds ferns, which pays with "
    "thousands of objects.  [default: 1, or 3 for a large set of several classes]",
)
@click.option(
    "--any-angle",
    is_flag=True,
    help="Train the refinement stage on rotated images too, so that `haar detect --angles` needs a scan "
    "only every 45 degrees.",
)
@options.overwrite
@options.seed
@options.threads
def command(**arguments: Any) -> None:
    """Train a detector from labelled images, or from crops and backgrounds.

    There are two types of model, and training says which it chose and why. A .json output gives
    a fern model: boosted ferns on colour and gradient channels, for every class. An .xml output,
    --features other than planes, or an option for trees only gives a Haar or LBP cascade: boosted trees on
    grey features, for one class.

    After Ctrl-C or a crash, the same command resumes from the last finished stage.

    \b
    Examples:
      haar train --pos labelled/ -o model.json
      haar train --pos crops/ --neg backgrounds/ -o model.xml
    """
    process.configure_image_libraries()
    click.echo(train(**arguments, progress=True).summary())
