"""Real ``transformers`` models, made tiny by their configuration, with their own batches."""

import numpy as np
import pytest
from back_ends import Torch
from pyro_targets import torch
from torch.utils.data import DataLoader

from pp_bounded import evaluation as ev
from pp_bounded import models
from pp_bounded.models.torch import as_model

transformers = pytest.importorskip("transformers")

NETS = Torch()
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS[5:], RNG.integers(1, 7))) for _ in range(24)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return transformers.BertTokenizer.from_pretrained(folder)


def bert(kind=None, length=8):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=8, max_position_embeddings=length, num_labels=3, initializer_range=0.5,
    )  # fmt: skip
    return (kind or transformers.BertForSequenceClassification)(config).eval()


def labelled(tokenizer):
    return [{**tokenizer(text), "label": text.count("good") % 3} for text in TEXTS]


@pytest.mark.parametrize("layers", [None, "classifier"])
def test_a_classifier_is_sampled_from_its_padded_batches_and_served(tokenizer, tmp_path, layers):
    net, collate = bert(), transformers.DataCollatorWithPadding(tokenizer)
    loader = DataLoader(labelled(tokenizer), 4, shuffle=True, collate_fn=collate)
    model = as_model(net, layers=layers)
    idata = NETS.sample_briefly(model, loader, modes=net, predict_at=loader)
    models.save(idata, tmp_path / "bert.nc", model=model)

    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    served = models.load_predictor(tmp_path / "bert.nc", bert())(**batch).mean
    np.testing.assert_allclose(
        served, idata.predictions["probs"].mean(["chain", "draw"]), atol=1e-5
    )
    last = {name: torch.tensor(draws.values[0, -1]) for name, draws in idata.posterior.items()}
    net.load_state_dict(last, strict=False)
    one_by_one = torch.cat([net(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    np.testing.assert_allclose(
        idata.predictions["probs"][0, -1], one_by_one.softmax(-1).detach(), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:Sampling did not help")
@pytest.mark.parametrize("how", ["classifier", "lora", "pretrained"])
def test_texts_of_3_to_200_tokens_are_sampled_with_a_held_out_loader(tokenizer, how):
    rng, peft = np.random.default_rng(1), pytest.importorskip("peft")
    texts = [" ".join(rng.choice(WORDS[5:], rng.integers(1, 199))) for _ in range(128)]
    rows = [{**tokenizer(text), "label": int(text.startswith("good"))} for text in texts]
    collate = transformers.DataCollatorWithPadding(tokenizer)
    loader, held_out = (DataLoader(r, 16, collate_fn=collate) for r in (rows[:96], rows[96:]))
    net, options = bert(length=200), {"layers": "classifier"} if how == "classifier" else {}
    if how == "lora":
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
        net = peft.get_peft_model(net, config)
    elif how == "pretrained":
        options["pretrained"] = {n: 0.99 * v for n, v in net.bert.state_dict().items()}
    model = as_model(net, **options)
    idata = NETS.sample(model, loader, modes=net, held_out=held_out, cycles=1, cycle_epochs=1)
    found = ev.classification_metrics(
        NETS.predict(model, idata, held_out), [r["label"] for r in rows[96:]]
    )
    assert found.nll == pytest.approx(idata.held_out.attrs["nll"], rel=1e-4)
    assert found.nll < idata.held_out.attrs["checkpoint_nll"]


def own_log_likelihood(net, batches, shift=0):
    return sum(-net(**b).loss.item() * int((b["labels"][:, shift:] >= 0).sum()) for b in batches)


def test_labels_for_each_token_have_the_models_own_loss(tokenizer):
    net, rows = bert(transformers.BertForTokenClassification), [tokenizer(text) for text in TEXTS]
    rows = [{**row, "labels": [-100, *(i % 3 for i in row["input_ids"][1:])]} for row in rows]
    loader = DataLoader(
        rows, 3, collate_fn=transformers.DataCollatorForTokenClassification(tokenizer)
    )
    expected = own_log_likelihood(net, loader)
    for data in (loader, list(loader)):
        assert NETS.log_likelihood(as_model(net), data, None) == pytest.approx(expected, rel=1e-5)
    idata = NETS.sample_briefly(
        as_model(net, layers="classifier"), loader, modes=net, predict_at=loader
    )
    assert idata.predictions["probs"].shape == (1, 3, 24, 8, 3)


def test_a_causal_language_model_is_scored_on_the_next_token(tokenizer):
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5
    )
    net = transformers.GPT2LMHeadModel(config).eval()
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader([tokenizer(text) for text in TEXTS], 5, collate_fn=collate)
    found = NETS.log_likelihood(as_model(net), loader, None)
    assert found == pytest.approx(own_log_likelihood(net, loader, shift=1), rel=1e-5)


def test_of_a_reloaded_peft_model_only_the_adapters_are_sampled(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    trained = peft.get_peft_model(
        bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    )
    trained.save_pretrained(tmp_path)
    net = peft.PeftModel.from_pretrained(bert(), tmp_path)
    net.requires_grad_(False)
    model = as_model(net)
    assert set(model.weights) == {name for name, p in trained.named_parameters() if p.requires_grad}
    batch = transformers.DataCollatorWithPadding(tokenizer)(labelled(tokenizer))
    idata = NETS.sample_briefly(model, batch, modes=model.mode)
    assert all(draws.std("draw").min() > 0 for draws in idata.posterior.values())
    np.testing.assert_allclose(
        NETS.own_probs(model, batch), net(**batch).logits.softmax(-1), atol=1e-5
    )


def test_a_pretrained_encoder_under_a_new_head_is_run_once_for_each_row():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(0)
    try:
        words = transformers.AutoTokenizer.from_pretrained(name)
        net = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    things = [
        ["cat", "dog", "horse", "sheep", "goat", "cow"],
        ["car", "bus", "van", "truck", "train", "jeep"],
    ]
    texts = [
        (form.format(t), y) for y in (0, 1) for t in things[y] for form in ("{}", "a big old {}")
    ]
    rows = [words(text) | {"labels": label} for text, label in texts]
    loader = DataLoader(rows, 8, collate_fn=transformers.DataCollatorWithPadding(words))
    passes = []
    net.bert.register_forward_hook(lambda *_: passes.append(1))

    model = as_model(net, layers="classifier")
    mode = NETS.train(model, loader, epochs=60, learning_rate=0.03)
    idata = NETS.sample(model, loader, modes=mode, cycles=2, cycle_epochs=60)
    assert 0 < len(passes) < 60
    new = words(["a small pig", "a taxi"], padding=True, return_tensors="pt")
    assert NETS.api.as_predictor(model, idata)(**new).mean.argmax(-1).tolist() == [0, 1]
