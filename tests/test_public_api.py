"""The public names, as pinned in public_api.txt. As a script, this rewrites that file.

A program that follows the manual keeps working, unless its users gain by a break and the changelog
has the upgrade step. So read what a rewrite removes.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

from pp_bounded.experiments._cli import parser

PINNED = Path(__file__).with_name("public_api.txt")
JAX_SIDE = ["pp_bounded", "pp_bounded.models", "pp_bounded.evaluation", "pp_bounded.experiments"]
TORCH_SIDE = {"pp_bounded.pyro": "pp_bounded", "pp_bounded.models.torch": "pp_bounded.models"}
# Users get these from functions. Their members are public, and their constructors are not.
MADE_BY_US = {"NetModel", "HDR", "LabelSet", "ConflictCheck", "Threshold"}
UNNAMED_RESULTS = [
    "pp_bounded._run.diagnosis.Diagnosis",
    "pp_bounded.models._pipeline.tuning.Choice",
    "pp_bounded.models._serving.predictor.Prediction",
    "pp_bounded.evaluation._metrics.ClassificationMetrics",
    "pp_bounded.evaluation._metrics.RegressionMetrics",
    "pp_bounded.evaluation._ood.OODReport",
    "pp_bounded.evaluation._ood.Estimate",
    "pp_bounded.experiments._data.LabeledImages",
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members(kind):
    """Those that we define. A kernel's methods are its host's protocol."""
    if kind.__name__ == "BoundedMALA":
        return
    found = (
        {f.name: None for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    )
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("pp_bounded"):
            found |= vars(owner)
    for name, value in sorted(found.items()):
        if not name.startswith(("_", "set_")):
            is_method = inspect.isfunction(value) or isinstance(value, classmethod)
            yield f"{kind.__name__}.{name}" + (signature(getattr(kind, name)) if is_method else "")


def lines_of(name, value):
    if not inspect.isclass(value):
        return [name + signature(value)]
    if name in MADE_BY_US or issubclass(value, Warning):
        return [name, *members(value)]
    return [
        name + signature(value if issubclass(value, tuple) else value.__init__),
        *members(value),
    ]


def of_module(name):
    module = importlib.import_module(name)
    return [line for one in sorted(module.__all__) for line in lines_of(one, getattr(module, one))]


def of_results():
    paths = (path.rsplit(".", 1) for path in UNNAMED_RESULTS)
    return [
        line for at, name in paths for line in members(getattr(importlib.import_module(at), name))
    ]


def of_commands():
    lines = []
    for name, command in next(a for a in parser()._actions if a.dest == "command").choices.items():
        for action in command._actions:
            if not isinstance(action, argparse._HelpAction):
                words = [name, *(action.option_strings or [action.dest.upper()])]
                words += ["{" + ",".join(action.choices) + "}"] if action.choices else []
                words += ["required"] if action.required and action.option_strings else []
                lines.append(" ".join(words + ([f"= {action.default}"] if action.default else [])))
    return lines


def pinned(section):
    blocks = (block.splitlines() for block in PINNED.read_text(encoding="utf-8").split("\n\n"))
    return next(lines[1:] for lines in blocks if lines[0] == f"[{section}]")


@pytest.mark.parametrize("module", [*JAX_SIDE, *TORCH_SIDE])
def test_a_modules_names_and_signatures_are_the_pinned_ones(module):
    if module in TORCH_SIDE:
        pytest.importorskip("pyro.infer", reason="needs the pyro extra")
    assert of_module(module) == pinned(module)


def test_the_results_fields_are_the_pinned_ones():
    assert of_results() == pinned("results")


def test_the_commands_and_their_options_are_the_pinned_ones():
    assert of_commands() == pinned("pp-bounded")


@pytest.mark.parametrize(("torch_side", "jax_side"), TORCH_SIDE.items())
def test_namesakes_differ_only_in_a_seed_for_the_key_and_in_how_data_and_nets_come(
    torch_side, jax_side
):
    def calls(section):
        split = (line.partition("(") for line in pinned(section))
        return {name: rest for name, _, rest in split}

    ours = calls(jax_side)
    for name, rest in calls(torch_side).items():
        if rest != ours[name]:
            same = rest.replace("seed", "key").replace(" y=None", " y")
            only_jax = r" params=None,|, train_fn=None|, forward_mode_differentiation=False"
            own = re.sub(only_jax, "", ours[name]).replace("key=None, seed=None", "key")
            assert same == own.replace(" y=None", " y"), name


if __name__ == "__main__":
    sections = {name: of_module(name) for name in [*JAX_SIDE, *TORCH_SIDE]}
    sections |= {"results": of_results(), "pp-bounded": of_commands()}
    blocks = ("\n".join([f"[{name}]", *lines]) for name, lines in sections.items())
    PINNED.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
