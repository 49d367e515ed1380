"""The manual's pages that need PyTorch, as a reader would type them. They download their models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.e2e.pytorch.client.helpers import assert_close, assert_covers_source

DOCS = Path(__file__).parents[4] / "docs"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def test_the_embeddings_are_those_of_pytorch_and_the_page_prints_what_it_says(client):
    build, use = blocks("embeddings.md", "python")
    exec(build, {})
    check = "import sys; assert 'torch' not in sys.modules; np.save('long', embed(['word ' * 400, '']))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", use + check], env=environment, text=True)
    assert [printed] == blocks("embeddings.md", "text")

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    # One at a time, so that no padding or mask has a part in what is expected.
    alone = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in ["word " * 400, ""])
    means = torch.stack([model(**each).last_hidden_state[0].mean(0) for each in alone])
    assert_close([np.load("long.npy")], [means / means.norm(dim=1, keepdim=True)])
    assert_covers_source(json.loads(Path("minilm/manifest.json").read_text()))


def test_the_examples_of_modules_work(client):
    names = {}
    exec("\n".join(blocks("pytorch.md", "python")), names)
    x = torch.randn(3, 3, 96, 64)
    assert_close(names["net"](x.numpy()), [names["model"].eval()(x)])


def test_a_language_model_answers_in_python_and_in_c(client):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    (build, compile_and_run), (source,) = (blocks("language-models.md", each) for each in ("sh", "c"))
    subprocess.run(["sh", "-e", "-c", build], env=environment, check=True)
    Path("generate.c").write_text(source)
    commands = [sys.executable, "-c", "".join(blocks("language-models.md", "python"))], ["sh", "-c", compile_and_run]
    for command in commands:
        assert subprocess.check_output(command, env=environment, text=True) == "The capital of France is Paris.\n"
    assert json.loads(Path("smollm/manifest.json").read_text())["verification"]["status"] == "passed"
