"""Novelty on text, against detectors that read a net's last features.

Usage: python benchmarks/novelty.py QUERIES [--seeds 2 3 4] [--cycles 4]

QUERIES is CLINC150 (Larson et al., 2019) as a CSV file with the columns split, intent and text. In
each seed MiniLM learns 30 of its intents with LoRA. Queries of the other intents, and those
that fit none, are strange. Each rival gets the best of its settings on the test queries themselves.
With --cycles, the net is sampled too, and scores that use the draws' spread are tried.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import peft
import torch
import transformers
from scipy import special
from sklearn.covariance import ShrunkCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from torch.utils.data import DataLoader

from pp_bounded import evaluation as ev
from pp_bounded.models.torch import as_model, fit_novelty, predict, sample_net

ENCODER, INTENTS, QUERIES_EACH, EPOCHS = "sentence-transformers/all-MiniLM-L6-v2", 30, 20, 4
STRANGE, QUIET = ("unseen intents", "out of scope"), {"progress_bar": False}
Scores = dict[str, np.ndarray]


def loaders_of(queries: pd.DataFrame, seed: int) -> dict[str, DataLoader[Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    queries = queries.sample(frac=1, random_state=seed)
    intents = queries[queries["split"] == "train"]["intent"].unique()[:INTENTS].tolist()
    known, split = queries["intent"].isin(intents), queries["split"]
    parts = {
        "training": queries[known & (split == "train")].groupby("intent").head(QUERIES_EACH),
        "validation": queries[known & (split == "val")],
        "ordinary": queries[known & (split == "test")],
        "unseen intents": queries[~known & (split == "test")][:500],
        "out of scope": queries[split == "oos_test"][:500],
    }
    collate, loaders = transformers.DataCollatorWithPadding(tokenizer), {}
    for name, part in parts.items():
        labels = [intents.index(one) if one in intents else 0 for one in part["intent"]]
        rows = [tokenizer(t) | {"labels": y} for t, y in zip(part["text"], labels, strict=True)]
        rows.sort(key=lambda row: len(row["input_ids"]))
        loaders[name] = DataLoader(rows, 16, shuffle=name == "training", collate_fn=collate)
    return loaders


def fine_tuned(loader: DataLoader[Any]) -> Any:
    net = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=INTENTS
    )
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=8)).train()
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, EPOCHS * len(loader), pct_start=0.1
    )
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            net(**batch).loss.backward()
            optimizer.step()
            schedule.step()
    return net.eval()


@torch.no_grad()
def rivals(net: Any, loaders: dict[str, DataLoader[Any]]) -> dict[tuple[str, float], Scores]:
    head, seen, features = net.classifier.modules_to_save.default, [], {}
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0].double().numpy())):
        for name in ("training", "ordinary", *STRANGE):
            seen.clear()
            labels = [(net(**batch), batch["labels"])[1] for batch in loaders[name]]
            features[name] = np.concatenate(seen), np.concatenate(labels)
    (x, y), w, b = features.pop("training"), head.weight.numpy(), head.bias.numpy()
    means, origin = np.array([x[y == k].mean(0) for k in range(INTENTS)]), -np.linalg.pinv(w) @ b

    def mahalanobis(new: np.ndarray, shrinkage: float) -> np.ndarray:
        fitted = ShrunkCovariance(shrinkage=shrinkage).fit(x - means[y])
        return np.min([fitted.mahalanobis(new - mean) for mean in means], axis=0)

    def neighbours(new: np.ndarray, count: float) -> np.ndarray:
        fitted = NearestNeighbors(n_neighbors=int(count)).fit(normalize(x))
        return fitted.kneighbors(normalize(new))[0][:, -1]

    def vim(new: np.ndarray, share: float) -> np.ndarray:
        rest = np.linalg.eigh((x - origin).T @ (x - origin))[1][:, : -int(share * len(origin))]
        own, found = (np.linalg.norm((rows - origin) @ rest, axis=1) for rows in (x, new))
        return (x @ w.T + b).max(1).mean() * found / own.mean() - special.logsumexp(
            new @ w.T + b, 1
        )

    settings = {mahalanobis: (1e-6, 0.01, 0.1), neighbours: (1, 5, 10), vim: (0.25, 0.5, 0.75)}
    return {
        (rival.__name__, value): {name: rival(new, value) for name, (new, _) in features.items()}
        for rival, values in settings.items()
        for value in values
    }


def ours(model: Any, draws: Any, loaders: dict[str, DataLoader[Any]]) -> dict[str, Scores]:
    idata = fit_novelty(model, draws, loaders["training"], held_out=loaders["validation"], **QUIET)
    scores: dict[str, Scores] = {}
    for name in ("validation", "ordinary", *STRANGE):
        found = predict(model, idata, loaders[name], batch_size=32, **QUIET)
        logits = np.log(found["predictions"]["probs"])
        variance = (logits - logits.mean("class")).var(["chain", "draw"]).mean("class")
        parts = {"novelty": ev.novelty(found), "entropy": ev.entropy(found)["total"]}
        if logits.sizes["draw"] > 1:
            parts |= {"disagreement": ev.entropy(found)["epistemic"], "logits' variance": variance}
        for score, values in parts.items():
            scores.setdefault(score, {})[name] = values.values
    for spread in list(scores)[2:]:
        # As a fourth p-value in novelty's harmonic mean, with a share of a fifth.
        known = scores[spread]["validation"]
        scores[f"novelty with {spread}"] = {
            name: np.logaddexp(
                scores["novelty"][name] + np.log(0.8),
                np.log(0.2 * (len(known) + 1) / (1 + (known >= values[:, None]).sum(1))),
            )
            for name, values in scores[spread].items()
        }
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries")
    parser.add_argument("--seeds", nargs="+", type=int, default=[2, 3, 4])
    parser.add_argument("--cycles", type=int)
    args = parser.parse_args()
    for seed in args.seeds:
        torch.manual_seed(seed)
        loaders = loaders_of(pd.read_csv(args.queries), seed)
        model = as_model(net := fine_tuned(loaders["training"]))
        scores: dict[Any, Scores] = rivals(net, loaders)
        scores |= {(name, 0): s for name, s in ours(model, model.mode, loaders).items()}
        if args.cycles:
            options = {"held_out": loaders["validation"], "cycles": args.cycles, **QUIET}
            idata = sample_net(model, loaders["training"], seed=seed, **options)
            scores |= {(f"draws: {name}", 0): s for name, s in ours(model, idata, loaders).items()}
        rows = {
            key: [ev.ood_auc(s["ordinary"], s[n]) for n in STRANGE] for key, s in scores.items()
        }
        table = pd.DataFrame(rows, STRANGE).T.groupby(level=0, sort=False).max()
        print(f"Seed {seed}, AUC", table.to_string(float_format="%.3f"), sep="\n")
        novelty = scores["novelty", 0]
        flags = ev.ood_threshold(novelty["validation"]).flags(novelty["ordinary"])
        print("False alarms by fifth of length:", flags.reshape(5, -1).mean(1).round(3), flush=True)


if __name__ == "__main__":
    main()
