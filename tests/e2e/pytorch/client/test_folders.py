"""`opforge convert FOLDER`, on small Hugging Face models with random weights."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import opforge
from tests.e2e.pytorch.client.helpers import assert_close, assert_covers_source, names
from tests.opforge.client.helpers import command

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
SMALL |= {"initializer_range": 0.2}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}


def saved(kind, **config):
    torch.manual_seed(0)
    model = kind(kind.config_class(**config)).eval()
    model.save_pretrained("net")
    return model


def converted(flags=""):
    command(f"convert net --output built {flags}")
    built = opforge.load("built")
    assert_covers_source(built.manifest)
    return built, {each["name"]: (each["min"], each["max"]) for each in built.manifest.get("dims", ())}


def text(batch, tokens):
    mask = torch.arange(tokens) < torch.randint(1, tokens + 1, (batch, 1))
    return {"input_ids": torch.randint(99, (batch, tokens)), "attention_mask": mask.long()}


def agrees(built, model, inputs, **constants):
    want = model(**inputs, **constants)
    got = built(**{name: each.numpy() for name, each in inputs.items()})
    assert_close(got, [want[name] for name in names(built.manifest)[1]])


def test_an_encoder_takes_any_batch_and_as_many_tokens_as_it_has_positions_for(client):
    model = saved(hf.RobertaModel, **SMALL, max_position_embeddings=66)
    built, dims = converted()
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    assert names(built.manifest) == (inputs, ["last_hidden_state", "pooler_output"])
    assert (built.manifest["name"], dims) == ("net", {"batch": (1, 32), "tokens": (1, 64)})
    for shape in [(1, 1), (32, 64), (3, 9)]:
        agrees(built, model, text(*shape) | {"token_type_ids": torch.randint(2, shape)})


def test_a_decoder_in_bfloat16_is_built_in_float32_with_the_sizes_that_are_asked(client):
    model = saved(hf.LlamaForCausalLM, **SMALL, num_key_value_heads=2)
    model.bfloat16().save_pretrained("net")
    built, dims = converted("--input input_ids=1,length --dim length=1..40")
    assert (names(built.manifest), dims) == ((["input_ids", "attention_mask"], ["logits"]), {"length": (1, 40)})
    for tokens in (1, 40):
        agrees(built, hf.LlamaForCausalLM.from_pretrained("net", dtype=torch.float32), text(1, tokens))


def test_an_encoder_with_a_decoder(client):
    model = saved(hf.T5ForConditionalGeneration, **T5)
    built, _ = converted("--dim batch=1..3 --dim tokens=1..30 --dim decoder_tokens=1..9 --output-tensor logits")
    for batch, tokens, more in [(1, 30, 1), (3, 5, 9)]:
        agrees(built, model, text(batch, tokens) | {"decoder_input_ids": torch.randint(99, (batch, more))})


def test_an_image_model_takes_one_image_of_its_own_size(client):
    model = saved(hf.ViTForImageClassification, **SMALL, image_size=32, patch_size=8)
    built, dims = converted()
    assert dims == {}
    agrees(built, model, {"pixel_values": torch.randn(1, 3, 32, 32)})
    assert "logits" in command("check net").stdout


def test_a_module_of_transformers_gives_no_cache(client):
    model, ids = saved(hf.LlamaForCausalLM, **SMALL), torch.randint(99, (1, 6))
    built = client.load(client.convert(model, hf.BatchEncoding({"input_ids": ids})))
    assert names(built.manifest) == (["input_ids"], ["logits"])
    agrees(built, model, {"input_ids": ids.flip(1)})


def reconfigured(**keys):
    Path("net/config.json").write_text(json.dumps(json.loads(Path("net/config.json").read_text()) | keys))
    Path("net/own.py").write_text("open('ran', 'w')\nfrom transformers import BertConfig as C, BertModel as M\n")


OWN_CODE = {"auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (OWN_CODE | {"architectures": ["M"]}, "needs its own code, which is never run"),
        (OWN_CODE | {"architectures": None, "model_type": "own"}, "needs its own code, which is never run"),
        ({"architectures": ["FutureModel"]}, "upgrade transformers"),
        ({"architectures": ["BertForSequenceClassification"]}, 'such as "classifier.bias", which would be random'),
        ({"intermediate_size": 50}, "cannot be loaded by transformers"),
        ({"quantization_config": {"quant_method": "gptq"}}, "holds a quantised model"),
    ],
)
def test_a_folder_that_cannot_be_loaded_as_it_is_is_refused(client, keys, complaint):
    saved(hf.BertModel, **SMALL)
    reconfigured(**keys)
    assert complaint in " ".join(command("convert net", 2).stderr.split())
    assert not Path("ran").exists()


def test_no_code_is_run_where_transformers_has_the_class(client):
    model = saved(hf.BertModel, **SMALL)
    kernel = "nobody/attention"
    reconfigured(**OWN_CODE, attn_implementation=kernel, _attn_implementation_internal=kernel)
    built, _ = converted("--dim batch=1 --dim tokens=8")
    assert not Path("ran").exists()
    agrees(built, model, text(1, 8) | {"token_type_ids": torch.randint(2, (1, 8))})


def test_pickled_weights_are_not_loaded(client):
    torch.save(saved(hf.BertModel, **SMALL).state_dict(), "net/pytorch_model.bin")
    Path("net/model.safetensors").unlink()
    assert "only as a pickle" in " ".join(command("convert net", 2).stderr.split())


@pytest.mark.parametrize("save", [torch.save, lambda net, path: torch.jit.save(torch.jit.script(net), path)])
def test_a_checkpoint_gets_the_lines_that_export_it(client, save):
    save(torch.nn.Linear(2, 3), "net.pt")
    assert "opforge.Client().convert(model, example_inputs)" in command("convert net.pt", 2).stderr
