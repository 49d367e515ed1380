"""Make the files that need PyTorch: python torch_files.py KIND FOLDER. It runs in an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY_STEPS = 64
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def _write_gguf(model: Any, path: Path) -> None:
    """Only to be timed. So it has no vocabulary, and its heads are not permuted for llama.cpp's rotation."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weights in model.named_parameters():
        for theirs, own in GGUF_NAMES.items():
            name = name.replace(theirs, own)
        writer.add_tensor(name, weights.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def smollm(folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    for each in (model, tokenizer):
        each.save_pretrained(folder / "source")
    for precision in ("int4", "fp32"):
        options = ["-i", folder / "source", "-o", folder / precision, "-p", precision, "-e", "cpu", "-c", folder]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *map(str, options)], check=True)
    _write_gguf(model, folder / "fp32.gguf")
    ids = prompt = tokenizer("The history of the compiler begins", return_tensors="pt").input_ids
    for _ in range(GREEDY_STEPS):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    (folder / "done.json").write_text(json.dumps({"prompt": prompt.shape[1], "tokens": ids[0].tolist()}))


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x, return_dict=False)[0]


def encoders(folder: Path) -> None:
    """Each as a .pt2, and as PyTorch exports it to ONNX."""
    load = transformers.AutoModel.from_pretrained
    models = {
        "ViT-B16": (load("google/vit-base-patch16-224"), torch.rand(1, 3, 224, 224)),
        "Whisper-tiny": (load("openai/whisper-tiny").encoder, torch.rand(1, 80, 3000)),
        "MiniLM-L6": (load("sentence-transformers/all-MiniLM-L6-v2"), torch.randint(1000, 20000, (1, 128))),
        "ResNet-50": (load("microsoft/resnet-50"), torch.rand(1, 3, 224, 224)),
    }
    for name, (model, x) in models.items():
        module = FirstOutput(model).eval()
        torch.export.save(torch.export.export(module, (x,)), folder / f"{name}.pt2")
        torch.onnx.export(module, (x,), folder / f"{name}.onnx", external_data=False)
    (folder / "done.json").write_text("{}")


if __name__ == "__main__":
    with torch.no_grad():
        {"smollm": smollm, "encoders": encoders}[sys.argv[1]](Path(sys.argv[2]))
