import http.server
import io
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.support import DEVICE, DEVICES, ROOT, assert_exact, mock_hub_kernels, python, rows
from trainloop import UsageError
from trainloop.cli import recipe
from trainloop.cli.build import build_trainer
from trainloop.cli.main import main

SMOKE = ROOT / "recipes/mrpc_smoke"


@pytest.fixture(autouse=True)
def _recipes_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    if DEVICE == "cuda":
        mock_hub_kernels(monkeypatch.setattr)


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("bert"))


def write_tiny_bert(folder):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(set((SMOKE / "train.tsv").read_text().lower().split()))
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).bfloat16().save_pretrained(folder)
    return folder


def shortened(name, bert):
    if name == "gan":
        return ["loader.dataset.size=50", "loader.batch_size=16", "train.epochs=3"]
    if name == "pretrain_gpt":
        Path("text").write_text("größe, " * 4 + (SMOKE / "dev.tsv").read_text()[:300], "utf-8")
        small = ["data.context=16", "loader.batch_size=7", "model.width=8", "model.layers=1"]
        return ["data.path=text", "train.max_steps=8", *small]
    return [str(ROOT / "configs/mrpc_smoke.yaml"), f"model.name={bert}", "data.train_size=20"]


def trainer_for(name, *changes):
    return build_trainer(recipe.load(str(ROOT / f"recipes/{name}.yaml"), list(changes)))


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["gan", "pretrain_gpt", "mrpc_bert"])
def test_each_recipe_resumes_from_every_step(name, precision, device, tiny_bert):
    changes = [
        *shortened(name, tiny_bert),
        f"train.precision={precision}",
        f"train.device={device}",
    ]
    assert_exact(lambda: trainer_for(name, *changes))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_each_overlay_fits_its_recipes(path):
    recipes = list((ROOT / "recipes").glob("*.yaml"))
    own = [one for one in recipes if one.stem.split("_")[0] == path.stem.split("_")[0]]
    for one in own or recipes:
        assert one.read_text().startswith(f"# python -m trainloop recipes/{one.name}\n")
        assert recipe.load(str(one), [str(path)]).values != recipe.load(str(one), []).values


def test_the_gan_takes_the_same_first_steps_in_fp16():
    def losses(precision):
        changes = ["train.max_steps=20", f"train.precision={precision}", "loader.batch_size=64"]
        trainer = trainer_for(
            "gan", *changes, f"train.checkpoint_dir={precision}", "train.device=cpu"
        )
        if trainer.scaler:
            trainer.scaler.scale = 1024.0  # so that no step overflows
        trainer.fit()
        return [row[key] for row in rows(precision) for key in ("critic_loss", "generator_loss")]

    assert losses("fp16") == pytest.approx(losses("fp32"), rel=0.02)


def test_the_gpt_learns_and_writes_samples():
    small = ["model.layers=1", "train.max_steps=60", "data.context=16", "train.checkpoint_dir=ckpt"]
    assert trainer_for("pretrain_gpt", *small).fit().metrics["loss"] < 3.0 < rows()[0]["loss"]
    assert b"sample/text_summary" in next(Path("ckpt/tensorboard").iterdir()).read_bytes()


def test_the_exported_bert_predicts_the_same_in_transformers(tiny_bert):
    from transformers import AutoModelForSequenceClassification

    trainer = trainer_for("mrpc_bert", *shortened("mrpc_bert", tiny_bert), "train.device=cpu")
    assert {"loss", "accuracy", "f1"} == trainer.fit().metrics.keys()
    assert trainer.model.dtype is torch.float32  # although the file has bfloat16
    assert main(["export", "ckpt/latest", "out/"]) == 0
    Path("out/config.json").write_bytes((tiny_bert / "config.json").read_bytes())
    loaded, batch = (
        AutoModelForSequenceClassification.from_pretrained("out", dtype=torch.float32),
        next(iter(trainer.loader)),
    )
    assert torch.equal(loaded(**batch).logits, trainer.model.eval()(**batch).logits)


@pytest.fixture
def mrpc_data():
    return pytest.importorskip("mrpc_data")


def test_both_forms_of_the_corpus_and_windows_files_read_alike(mrpc_data):
    train, dev = ((SMOKE / f"{name}.tsv").read_text().splitlines() for name in ("train", "dev"))
    train[3] += ' "unbalanced, naïve'
    forms = {
        "glue": {"train.tsv": train, "dev.tsv": dev},
        "original": {
            "MSR_Paraphrase_Train.txt": train[:9] + dev[1:] + train[9:],
            "dev_ids.tsv": ["\t".join(line.split("\t")[1:3]) for line in dev[1:]],
        },
    }
    for form, files in forms.items():
        Path(form).mkdir()
        for name, lines in files.items():
            Path(form, name).write_bytes(
                ("\r\n".join(lines) + "\r\n\t\r\n\r\n").encode("utf-8-sig")
            )
    for split, count in (("train", 36), ("dev", 12)):
        pairs = mrpc_data.read(split, "glue", None)
        assert len(pairs) == count and pairs == mrpc_data.read(split, "original", None)
    assert mrpc_data.read("train", "glue", 3)[2][1].endswith('"unbalanced, naïve')


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("\t", ","), "line 1: expected the tab-separated header"),
        (lambda text: text.replace("\n0\t", "\nno\t", 1), "line 3: expected a label"),
    ],
)
def test_a_malformed_corpus_is_named_by_line(mrpc_data, edit, message):
    with pytest.raises(UsageError, match="must hold GLUE's"):
        mrpc_data.read("train", ".", None)
    for name in ("train.tsv", "dev.tsv"):
        Path(name).write_text(edit((SMOKE / name).read_text()))
    with pytest.raises(UsageError, match=f"train.tsv, {message}"):
        mrpc_data.read("train", ".", None)


def read_from_hub(port):
    code = "import mrpc_data as m; m.HUB_SECONDS = 2; print(m.read('dev', None, None))"
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": "hub", "NO_PROXY": "*"}
    return python(
        "-c", code, env=environment | {"PYTHONPATH": f"{ROOT}:{ROOT}/recipes"}, timeout=60
    )


def test_glue_comes_from_the_hub_and_then_from_its_cache(mrpc_data):
    import pyarrow.parquet

    table = pyarrow.table({"sentence1": ["a"], "sentence2": ["b"], "label": [1], "idx": [0]})
    pyarrow.parquet.write_table(table, content := io.BytesIO())

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_known = self.path.startswith("/datasets/nyu-mll/glue/resolve/")
            is_known &= self.path.endswith("/mrpc/validation-00000-of-00001.parquet")
            self.send_response(200 if is_known else 404)
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(content.getvalue())))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content.getvalue())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = read_from_hub(server.server_port)
        server.shutdown()
    assert online.stdout == read_from_hub(server.server_port).stdout == "[('a', 'b', 1)]\n"


def test_a_silent_hub_names_the_ways_out(mrpc_data):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        error = read_from_hub(silent.getsockname()[1]).stderr
    assert "data.dir" in error and "configs/mrpc_smoke.yaml" in error


def test_a_missing_extra_gets_the_install_command(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "mrpc_bert", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main([str(ROOT / "recipes/mrpc_bert.yaml")]) == 2
    assert 'pip install ".[mrpc]"' in capsys.readouterr().err
