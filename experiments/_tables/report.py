"""``pp-bounded report``: a saved run's page of diagnostics and calibration."""

import argparse
from pathlib import Path

from .options import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="the folder that `pp-bounded fit` wrote")
    parser.add_argument("--out", type=Path, metavar="FILE", help="(default: RUN/report.html)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def run(args: argparse.Namespace) -> None:
    from pp_bounded._io.atomic import writing

    from .run import HeldOut, TableModel

    model, held_out = TableModel.read(args.run), HeldOut.read(args.run)
    out = args.out or args.run / "report.html"
    check_output(out, args.overwrite, *args.run.glob("*.nc"))
    from .page import page

    html = page(model, held_out).html()
    with writing(out) as draft:
        draft.write_text(html, "utf-8", errors="replace")
    print(f"Report: {out}")
