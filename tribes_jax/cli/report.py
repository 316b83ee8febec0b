"""`tribes report`."""

from collections.abc import Sequence

from tribes_jax.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "report",
        "Plot learning curves, and compare runs across their training seeds.",
        "runs/first --out report",
        "runs/a runs/b --metric reward --out report",
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        help="A run's folder, a sweep's or a cross-play study's. FOLDER@N stops at update N.",
    )
    parser.add_path("--out", "DIR", "For the page, PNG and CSV. Replaces an earlier report.", required=True)
    add("--metric", metavar="NAME", help="The score to plot and compare (default: the world's main score).")
    add("--no-scripted", action="store_true", help="Leave out the scripted baselines, and so use no device.")
    options = parser.parse(argv)

    from tribes_jax.jobs.report.job import report

    report(options.runs, options.out, metric=options.metric, scripted=not options.no_scripted)
