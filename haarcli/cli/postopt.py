"""`haar postopt`."""

from typing import Any

import click

from haarcli.cli import options, process
lazy from haarcli.training.postopt import postopt


@click.command("postopt")
@click.argument("model")
@options.positives
@options.negatives
@click.option("-o", "--output", required=True, metavar="OUT", help="The new model: .xml, .yml or .json.")
@options.label
@click.option(
    "--hit-rate",
    type=options.get_training_option_type("hit_rate"),
    metavar="H",
    help="The fraction of positives that each stage of a hard cascade keeps.  [default: unchanged]",
)
@click.option(
    "--refit/--no-refit",
    default=True,
    help="Refit the leaf values too. --no-refit runs Lienhart and Maydt's procedure alone, which moves "
    "thresholds.  [default: on]",
)
@options.mirror
@click.option("--force", is_flag=True, help="Write the tuned model even if it is worse on validation data.")
@options.overwrite
@options.seed
@options.threads
def command(**arguments: Any) -> None:
    """Fine-tune a model on your images, or suppress its false positives.

    It accepts any model. To fine-tune, give newly labelled images, along with the old ones if you have them.
    To suppress false positives, give any positives, and --neg images from your camera. Each class's metrics
    are printed, before and after, on held-out images that the model was not trained on, if there are enough.
    A class that does not improve is written to OUT unchanged.

    \b
    Examples:
      haar postopt model.json --pos labelled/ -o tuned.json
      haar postopt model.xml --pos crops/ --neg backgrounds/ -o tuned.xml
    """
    process.configure_image_libraries()
    click.echo(postopt(**arguments, progress=True).summary())
