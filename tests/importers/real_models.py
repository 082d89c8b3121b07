"""Published architectures on the meta device, with the inputs of one step."""

from shardplan.importers.huggingface.builtin import BUILT_IN

BATCH, LENGTH = 8, 128
_IDS, _IMAGES = (BATCH, LENGTH), (BATCH, 3, 224, 224)
_TEXT, _PAIRS = {"input_ids": _IDS}, {"input_ids": _IDS, "decoder_input_ids": (BATCH, 64)}

# A name: the class that builds it, its config less transformers' defaults, and its inputs' shapes.
MODELS = {
    "gpt2": ("AutoModelForCausalLM", BUILT_IN["gpt2"], _TEXT),
    "bert": ("AutoModelForMaskedLM", {"model_type": "bert"}, _TEXT | {"attention_mask": _IDS}),
    "t5": ("AutoModelForSeq2SeqLM", {"model_type": "t5"}, _PAIRS),
    "vit": ("AutoModelForImageClassification", {"model_type": "vit"}, {"pixel_values": _IMAGES}),
    "resnet50": (
        "AutoModelForImageClassification",
        {"model_type": "resnet", "num_labels": 1000},
        {"pixel_values": _IMAGES},
    ),
    "llama8b": ("AutoModelForCausalLM", BUILT_IN["llama3-8b"], _TEXT),
    "llama70b": ("AutoModelForCausalLM", BUILT_IN["llama3-70b"], _TEXT),
    "qwen2": ("AutoModelForCausalLM", BUILT_IN["qwen2.5-7b"], _TEXT),
    "mixtral": ("AutoModelForCausalLM", {"model_type": "mixtral"}, _TEXT),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        {"model_type": "whisper"},
        {"input_features": (BATCH, 80, 3000), "decoder_input_ids": (BATCH, 64)},
    ),
}
# Others of different kinds: text, vision, speech and encoder-decoder.
MORE_MODELS = {
    "gpt_neox": ("AutoModelForCausalLM", {"model_type": "gpt_neox"}, _TEXT),
    "gemma2": ("AutoModelForCausalLM", {"model_type": "gemma2"}, _TEXT),
    "swin": (
        "AutoModelForImageClassification",
        {"model_type": "swin", "depths": [2, 2], "num_heads": [3, 6]},
        {"pixel_values": _IMAGES},
    ),
    "convnext": ("AutoModel", {"model_type": "convnext"}, {"pixel_values": _IMAGES}),
    "wav2vec2": ("AutoModelForCTC", {"model_type": "wav2vec2"}, {"input_values": (BATCH, 16000)}),
    "bart": ("AutoModelForSeq2SeqLM", {"model_type": "bart"}, _PAIRS),
}
_DEPTHS = "n_layer num_layers num_decoder_layers encoder_layers decoder_layers num_hidden_layers"


def build(torch, transformers, model, layers=2, training=False):
    """The module and its keyword inputs. With `layers=None` it has its full depth."""
    maker, content, shapes = model
    config = transformers.AutoConfig.for_model(**content, use_cache=False)
    for key in _DEPTHS.split() if layers else ():
        if key in vars(config):
            setattr(config, key, layers)
    if layers and getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    with torch.device("meta"):
        module = getattr(transformers, maker).from_config(config, dtype=torch.bfloat16)
        inputs = {
            name: torch.zeros(shape, dtype=torch.long if _is_whole(name) else torch.bfloat16)
            for name, shape in shapes.items()
        }
    return module.train(training), inputs


def _is_whole(name):
    return name.endswith(("ids", "mask", "labels"))
