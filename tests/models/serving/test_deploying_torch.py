"""Draws as the user's own modules, and as exported files, for torch and Hugging Face's nets."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pyro_targets import torch
from torch import nn
from torch.utils.data import DataLoader

from pp_bounded import evaluation as ev
from pp_bounded.models import Mode, load, load_predictor, save
from pp_bounded.models._net.labelled import training_rows
from pp_bounded.models._serving.features import above_frozen_layers
from pp_bounded.models.torch import as_model, as_nets, as_predictor, fit_novelty, predict

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

RNG, QUIET = np.random.default_rng(0), {"progress_bar": False}
TEXTS = [{"input_ids": RNG.integers(1, 20, n), "labels": n % 3} for n in RNG.integers(3, 200, 128)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shaken(arrays):
    return {name: value + 0.3 * torch.rand_like(value) for name, value in arrays.items()}


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def collate(rows):
    return padded(rows) | {"labels": torch.tensor([row["labels"] for row in rows])}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Loads an encoder under a new, random head."""
    folder = tmp_path_factory.mktemp("bert")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=12, max_position_embeddings=200, initializer_range=0.5, num_labels=3,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def served(model, x, y):
    """With novelty, a calibration, a threshold and label sets."""
    idata = fit_novelty(model, [shaken(model.weights) for _ in range(2)], x, **QUIET)
    idata.posterior.attrs["calibration_temperature"] = 0.7
    held_out = predict(model, idata, x, **QUIET)
    rules = {"threshold": ev.ood_threshold(held_out, 0.3), "conformal": ev.conformal(held_out, y)}
    predictor = as_predictor(model, idata, **rules)
    return SimpleNamespace(model=model, idata=idata, rules=rules, predictor=predictor)


@pytest.fixture(scope="module")
def lora(pretrained):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = as_model(peft.get_peft_model(pretrained(), config))
    return served(model, DataLoader(TEXTS, 16, collate_fn=collate), collate(TEXTS)["labels"])


def assert_same(found, prediction):
    assert set(found) == {name for name, value in vars(prediction).items() if value is not None}
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(prediction, name), rtol=2e-3, atol=1e-4)


def cnn():
    layers = nn.Conv2d(1, 3, 2, padding=1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(75, 3))


def test_each_draw_is_a_module_of_the_users_class_with_its_own_statistics():
    model, x = as_model(cnn()), torch.randn(5, 1, 4, 4)
    modes = [Mode(*map(shaken, model.mode)) for _ in range(3)]
    nets, probs = as_nets(model, modes), predict(model, modes, x, **QUIET).predictions["probs"]
    assert [type(net) for net in nets[:]] == [nn.Sequential] * 3
    found = [net(x).softmax(-1).detach() for net in nets]
    np.testing.assert_allclose(found, probs[:, 0], atol=1e-5)


def test_the_adapters_draws_mix_as_their_own_peft_models_do(lora):
    nets, batch = as_nets(lora.model, lora.idata), padded(TEXTS[:3])
    assert isinstance(nets[-1], peft.PeftModel)
    each = [(net(**batch).logits / nets.temperature).softmax(-1).detach() for net in nets]
    np.testing.assert_allclose(lora.predictor(**batch).mean, nets.shares @ np.stack(each, 1), 1e-4)


def test_a_texts_novelty_does_not_depend_on_its_padding(lora):
    alone = [lora.predictor(**padded([text])).novelty.item() for text in TEXTS[:4]]
    np.testing.assert_allclose(alone, lora.predictor(**padded(TEXTS[:4])).novelty, atol=0.02)


def test_an_adapters_file_needs_no_backbone_and_suits_a_model_that_peft_has_reloaded(
    lora, pretrained, tmp_path
):
    save(lora.idata, tmp_path / "lora.nc", model=lora.model, keep_frozen=False, **lora.rules)
    assert all("original_module" in name for name in load(tmp_path / "lora.nc").frozen)
    as_nets(lora.model, lora.idata)[0].save_pretrained(tmp_path)
    net, batch = peft.PeftModel.from_pretrained(pretrained(), tmp_path), padded(TEXTS[:4])
    found = load_predictor(tmp_path / "lora.nc", net)(**batch)
    assert_same({k: v for k, v in vars(found).items() if v is not None}, lora.predictor(**batch))
    net.base_model.model.bert.pooler.dense.bias.data += 1e-3
    with pytest.raises(ValueError, match="saved without their frozen layers"):
        load_predictor(tmp_path / "lora.nc", net)


def test_one_pass_of_the_backbone_gives_the_prediction_its_novelty_and_its_set(pretrained):
    net, passes = pretrained(), []
    net.bert.register_forward_hook(lambda *_: passes.append(1))
    batch = padded(TEXTS[:64])
    predictor = served(as_model(net, layers="classifier"), batch, np.arange(64) % 3).predictor
    passes.clear()
    prediction = predictor(**batch)
    assert len(passes) == 1
    assert len(prediction.novelty) == len(prediction.label_sets) == len(prediction.flagged) == 64


@pytest.mark.parametrize("size", [16, 128])
@pytest.mark.parametrize("layers", ["classifier", "bert.encoder"])
def test_ragged_text_gives_the_same_above_the_frozen_layers(pretrained, layers, size):
    model = as_model(pretrained(), layers=layers)
    data = training_rows(model, DataLoader(TEXTS, 16, collate_fn=collate), None)
    head, features = above_frozen_layers(model, model.frozen, data, size)
    assert head is not model or layers != "classifier"
    found, expected = (
        one._output(*model.mode, rows.inputs.take(slice(5, 12)))
        for one, rows in ((head, features), (model, data))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_an_exported_adapter_needs_nothing_of_ours_and_takes_any_batch(lora, tmp_path):
    example, batches = padded(TEXTS[:1]), [padded(TEXTS[1:2]), padded(TEXTS[:9])]
    program = lora.predictor.export(**example)
    torch.export.save(program, tmp_path / "lora.pt2")
    assert example["input_ids"].numpy().tobytes() not in (tmp_path / "lora.pt2").read_bytes()
    torch.save(batches, tmp_path / "batches.pt")
    code = (
        "import sys, torch; sys.modules.update(pp_bounded=None, transformers=None, peft=None);"
        "run = torch.export.load('lora.pt2').module();"
        "torch.save([run(**batch) for batch in torch.load('batches.pt')], 'found.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for batch, found in zip(batches, torch.load(tmp_path / "found.pt"), strict=True):
        assert_same(found, lora.predictor(**batch))
    assert_onnx_gives_the_same(lora.predictor, batches, tmp_path)


def test_whole_convolutional_nets_that_end_in_a_softmax_export_too(tmp_path):
    x = torch.randn(100, 1, 4, 4)
    predictor = served(as_model(cnn().append(nn.Softmax(-1))), x, np.arange(100) % 3).predictor
    batches = [{"input": 1.2 * x[:1]}, {"input": 1.2 * x[:9]}]
    assert_onnx_gives_the_same(predictor, batches, tmp_path)
    rows = ({0: torch.export.Dim.DYNAMIC},)
    directly = torch.export.export(copy.deepcopy(predictor), (x[:2],), dynamic_shapes=rows)
    assert_same(directly.module()(x[:5]), predictor(x[:5]))


def assert_onnx_gives_the_same(predictor, batches, folder):
    runtime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    predictor.export_onnx(folder / "net.onnx", **batches[0])
    session = runtime.InferenceSession(folder / "net.onnx")
    names = [output.name for output in session.get_outputs()]
    for batch in batches:
        feed = {name: x.numpy() for name, x in batch.items()}
        assert_same(dict(zip(names, session.run(names, feed), strict=True)), predictor(**batch))
