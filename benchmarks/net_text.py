"""The text tasks of ``nets.py``: all-MiniLM-L6-v2 on 30 intents of CLINC150, ten queries each."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peft
import torch
import transformers
from net_tasks import Rows, Splits
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from pp_bounded.models import Mode
from pp_bounded.models._baselines.swag import Iterates
from pp_bounded.models._net.labelled import training_rows
from pp_bounded.models._pipeline.training import Training
from pp_bounded.models.torch import as_model, sample_net

NAME = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS, EXAMPLES, HELD_OUT, BATCH_SIZE = 30, 10, 12, 16
RANK, DRAWS = 8, 8
RATES = {"lora": 3e-3, "whole": 2e-4}


class TextOwner:
    """Fine-tunes by AdamW along a line, with LoRA or ``"whole"``. See ``net_tasks.Owner``."""

    steps = 120

    def __init__(self, how: str, folder: Path) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Where the processor has bfloat16, this halves the time.
        torch.set_float32_matmul_precision("medium")
        self._how, self._tokenizer = how, transformers.AutoTokenizer.from_pretrained(NAME)
        queries = pd.read_csv(folder / "clinc150" / "queries.csv.gz")
        intents = queries.loc[queries["split"] == "train", "intent"].unique()
        chosen = np.random.default_rng(0).permutation(sorted(intents))[:INTENTS].tolist()

        def part(split: str, rows: slice, *, scored: bool = True) -> Any:
            """Rows that are only scored go by length, which saves padding."""
            own = queries[(queries["split"] == split) & queries["intent"].isin(chosen)]
            own = own.sample(frac=1, random_state=0).groupby("intent").nth[rows]
            own = own.sort_values("text", key=lambda text: text.str.len()) if scored else own
            return own["text"].tolist(), own["intent"].map(chosen.index).to_numpy()

        self.splits = Splits(
            part("train", slice(EXAMPLES), scored=False), part("val", slice(HELD_OUT)),
            part("train", slice(EXAMPLES, 3 * EXAMPLES)), part("test", slice(None)),
        )  # fmt: skip
        self.rows = len(self.splits.train[1])
        self.model = as_model(self._net(0))

    def inputs(self, split: str, **options: Any) -> Any:
        texts, labels = getattr(self.splits, split)
        rows = [self._tokenizer(t) | {"labels": y} for t, y in zip(texts, labels, strict=True)]
        collate = transformers.DataCollatorWithPadding(self._tokenizer)
        return DataLoader(rows, BATCH_SIZE, collate_fn=collate, **options)

    def trained(self, number: int) -> Mode:
        net, batches = self._net(number).train(), list[Any]()
        optimizer = torch.optim.AdamW(net.parameters(), RATES[self._how], fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, self.steps)
        while len(batches) < self.steps:
            batches += self.inputs("train", shuffle=True, drop_last=True)
        for batch in batches[: self.steps]:
            optimizer.zero_grad()
            net(**batch).loss.backward()
            optimizer.step()
            schedule.step()
        return as_model(net).mode

    def sample(self, mode: Mode, seed: int, held_out: bool, **options: Any) -> Any:
        base = transformers.AutoModel.from_pretrained(NAME) if self._how == "whole" else None
        model = as_model(self._with(mode), pretrained=base)
        options["held_out"] = self.inputs("held_out") if held_out else None
        loader = self.inputs("train", shuffle=True)
        return sample_net(model, loader, seed=seed, progress_bar=False, **options)

    def swag(self, mode: Mode, seed: int) -> Iterator[list[Mode]]:
        """The draws after a training's length of AdamW, at each of two constant rates."""
        data = training_rows(self.model, self.inputs("train"), None)
        epochs, generator = self.steps * BATCH_SIZE / self.rows, np.random.default_rng(seed)
        sizes = [weights.numel() for weights in mode.weights.values()]

        def draws(rate: float) -> list[Mode]:
            iterates = Iterates(sum(sizes), RANK)

            def collect(descent: Any, done: float) -> None:
                if done:
                    iterates.add(parameters_to_vector(descent.trained.values()).numpy())

            def drawn() -> Mode:
                parts = torch.tensor(iterates.mean + iterates.deviation(generator)).split(sizes)
                pairs = zip(mode.weights.items(), parts, strict=True)
                return mode._replace(weights={n: p.float().view_as(w) for (n, w), p in pairs})

            optimizer = partial(torch.optim.AdamW, lr=rate, fused=True)
            training = Training(epochs, None, None, optimizer, False, prior=False, dropout=True)
            training.run(self.model, data, generator, mode, collect, RANK)
            return [drawn() for _ in range(DRAWS)]

        return map(draws, (RATES[self._how], RATES[self._how] / 3))

    @torch.no_grad()
    def last_layer(self, mode: Mode, split: str) -> Rows:
        net, seen = self._with(mode), []
        net.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        outputs = torch.cat([net(**batch).logits for batch in self.inputs(split)])
        features = torch.cat(seen).double().numpy()
        return np.c_[features, np.ones(len(features))], outputs.double().numpy()

    def _with(self, mode: Mode) -> Any:
        net = self._net(0).eval()
        net.load_state_dict(mode.weights | mode.frozen, strict=False)
        return net

    def _net(self, seed: int) -> Any:
        torch.manual_seed(seed)
        kind = transformers.AutoModelForSequenceClassification
        net = kind.from_pretrained(NAME, num_labels=INTENTS)
        if self._how == "whole":
            return net
        return peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))
