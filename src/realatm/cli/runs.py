"""The handlers of ``realatm rank``, ``curves``, ``dashboard`` and ``tables``, which report on training runs."""

from argparse import Namespace

from realatm.atomic_write import atomic_write, validate_output_path
from realatm.errors import InputError, require_extra
from realatm.evaluation import dashboard
from realatm.evaluation.paper import build_paper_tables
from realatm.evaluation.ranking import build_ranking_table
from realatm.evaluation.runs import find_runs
from realatm.evaluation.wandb_tables import log_tables


def run_rank_command(arguments: Namespace) -> None:
    """Print the finished runs under a directory, sorted by the ``--by`` score."""
    build_ranking_table(find_runs(arguments.directory), arguments.by).print_table()


def run_curves_command(arguments: Namespace) -> None:
    """Plot the logged metrics of the runs under a directory to a PNG, SVG or PDF file."""
    validate_output_path(arguments.output, [], arguments.overwrite)
    if arguments.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output {arguments.output.name} has an unsupported suffix; use .png, .svg or .pdf")
    with atomic_write(arguments.output, arguments.overwrite) as temporary_path:
        dashboard.plot_curves(find_runs(arguments.directory), temporary_path)
    print(arguments.output)


def run_dashboard_command(arguments: Namespace) -> None:
    """Save the comparison workspace to W&B and print its URL."""
    require_extra("wandb_workspaces", "dashboard")
    import wandb

    try:
        print(dashboard.build_workspace(arguments.entity, arguments.project).save().url)
    except wandb.Error as error:
        raise InputError(
            f"cannot save the W&B workspace ({error}); run `wandb login`, or plot locally with `realatm curves`"
        ) from error


def run_tables_command(arguments: Namespace) -> None:
    """Print the results of ``make reproduce`` next to the paper's, as text, Markdown or LaTeX."""
    tables = {}
    for table_number, table in enumerate(build_paper_tables(arguments.directory), 1):
        tables[f"paper/table{table_number}"] = table
        if arguments.format == "text":
            table.print_table()
        else:
            print(table.format_markdown() if arguments.format == "markdown" else table.format_latex())
    if arguments.wandb_mode:
        log_tables(tables, arguments.command, arguments.directory, arguments.wandb_project, arguments.wandb_mode)
