"""Architectures of transformers, shrunk, with random weights."""

import inspect
from functools import partial

import torch
import transformers
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from tests.e2e.pytorch.exporting.cases import Case, Function, stirred

# With a dynamic batch and length.
DYNAMIC = "bert llama gpt2 t5 qwen3 distilbert roberta gemma2 deberta-v2 mpnet modernbert bloom"
STATIC = """
    whisper wav2vec2 hubert wavlm clip siglip vit dinov2 swin swinv2 beit segformer detr conditional_detr
    deformable_detr rt_detr yolos dpt glpn convnextv2 mobilevit mixtral qwen2_moe qwen3_moe gpt_oss deepseek_v3
    llama4_text olmoe granitemoe mistral phi phi3 gemma3_text gptj gpt_neo gpt_neox falcon opt mpt codegen xglm stablelm
    cohere glm4 mamba mamba2 rwkv lfm2 qwen3_next recurrent_gemma bart marian m2m_100 pegasus_x longt5
    switch_transformers albert electra xlnet convbert fnet big_bird roformer mobilebert squeezebert
    nystromformer canine layoutlm flaubert esm audio-spectrogram-transformer speech_to_text moonshine wav2vec2-conformer
    wav2vec2-bert sew-d data2vec-audio videomae timesformer owlvit vitdet focalnet cvt levit poolformer
    pvt_v2 bit mask2former patchtst
"""
RANGES = {0: Dim("batch", min=1, max=4), 1: Dim("tokens", min=2, max=40)}
SMALL = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size word_embed_proj_dim emb_dim projection_dim lru_width",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp attention_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok encoder_num_hidden_layers decoder_num_hidden_layers",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_local_experts "
    "num_experts n_routed_experts rotary_dim encoder_num_attention_heads decoder_num_attention_heads",
    8: "head_dim d_kv d_head sliding_window",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id",
    100: "vocab_size",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
# What the sizes above do not suit.
OWN = {
    # With the usual range, the scores that it ranks are all equal.
    "rt_detr": {"initializer_range": 0.1, "num_queries": 10},
    "whisper": {"max_source_positions": 20},
    "deepseek_v3": {"num_key_value_heads": 4, "qk_rope_head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2, "chunk_size": 8, "state_size": 8},
    "lfm2": {"full_attn_idxs": [1], "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "esm": {"vocab_size": 100, "position_embedding_type": "rotary"},
}
AS_THEY_ARE = "swin swinv2 segformer glpn convnextv2 mobilevit focalnet cvt levit poolformer pvt_v2 bit"
DECOMPOSED_EVERY = 3
MAX_PARAMETERS = 60_000_000


def cases():
    for at, name in enumerate(DYNAMIC.split()):
        yield f"{name}-dynamic", partial(_case, name, RANGES), at < 2
    for name in DYNAMIC.split()[:8]:
        yield f"{name}-automatic", partial(_case, name, {0: Dim.AUTO, 1: Dim.AUTO}), False
    for name in ("llama", "gemma2", "gpt2"):
        yield f"{name}-static-cache", partial(_with_static_cache, name), False
    for name in ("llama", "mixtral"):
        yield f"bfloat16-{name}", partial(_case, name, None, dtype=torch.bfloat16), False
    yield "mixtral-dynamic", partial(_case, "mixtral", RANGES), False
    yield "llama-eager", partial(_case, "llama", RANGES, attn_implementation="eager"), False
    for at, name in enumerate(STATIC.split()):
        yield name, partial(_case, name, None), at % DECOMPOSED_EVERY == 0


def _shrunk(kind):
    usual, taken = kind(), inspect.signature(kind).parameters
    sizes = {
        name: size for name, size in SIZES.items() if name in taken and not isinstance(getattr(usual, name, 0), list)
    }
    parts = {name: getattr(usual, name, None) for name in kind.sub_configs if "backbone" not in name}
    return sizes | {name: _shrunk(type(part)) for name, part in parts.items() if part is not None}


def _with_static_cache(name):
    """Its keys and values are buffers, which each token writes to."""
    kind = transformers.CONFIG_MAPPING[name]
    model = stirred(transformers.AutoModelForCausalLM.from_config(kind(**_shrunk(kind))))
    cache = {"batch_size": 1, "max_cache_len": 8}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    module = Function(
        lambda m, ids, at: m.net(input_ids=ids, cache_position=at), net=TorchExportableModuleWithStaticCache(model)
    )
    first, *later = ((torch.randint(3, 90, (1, 1)), torch.tensor([at])) for at in range(4))
    return Case(module, first, later=later)


def _case(name, dims, **options):
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**({} if name in AS_THEY_ARE.split() else _shrunk(kind)) | OWN.get(name, {}))
    config.use_cache = False
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it did not shrink")
    model = stirred(transformers.AutoModel.from_config(config, **options))
    inputs = _inputs(model, 2, 12)

    def run(module, *values):
        results = module.net(**dict(zip(inputs, values, strict=True))).values()
        return [each for each in results if torch.is_tensor(each)][:2]

    case = Case(Function(run, net=model), tuple(inputs.values()))
    if dims:
        case.dynamic_shapes = (dims,) * len(inputs)
        case.later = [tuple(_inputs(model, *sizes).values()) for sizes in ((1, 5), (3, 33))]
    return case


def _inputs(model, batch, length):
    taken, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    if "input_ids" in taken:
        inputs["input_ids"] = torch.randint(3, 90, (batch, length))
        if "attention_mask" in taken:
            inputs["attention_mask"] = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = torch.randint(3, 90, (batch, length))
    if "pixel_values" in taken:
        side = getattr(getattr(config, "vision_config", config), "image_size", None) or 160
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        inputs["pixel_values"] = torch.randn(1, *frames, 3, *((side, side) if isinstance(side, int) else side))
    shapes = {
        "whisper": (80, 40),
        "speech_to_text": (24, 80),
        "wav2vec2-bert": (24, 160),
        "audio-spectrogram-transformer": (1024, 128),
        "patchtst": (32, 1),
    }
    for name in {"input_features", "input_values", "past_values"} & set(list(taken)[:1]):
        inputs[name] = torch.randn(batch, *shapes.get(config.model_type, (2000,)))
    return inputs
